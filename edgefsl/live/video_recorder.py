"""Recording each camera's frames with its results drawn on them."""

from contextlib import ExitStack, closing
from pathlib import Path

from edgefsl.file_output import translate_write_errors
from edgefsl.imaging.video_writer import VideoWriter
from edgefsl.live.camera_pipeline import CameraPipeline
from edgefsl.live.frame_drawing import draw_results
from edgefsl.live.slugs import make_slug
from edgefsl.recognizer.annotation_writer import find_unused_path


class VideoRecorder:
    """An observer that writes CAMERA.annotated.mp4 for each camera. A failed write raises EdgeFSLError."""

    def __init__(self, output_directory: Path) -> None:
        with translate_write_errors(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
        self._output_directory = output_directory
        self._writers: dict[str, VideoWriter] = {}
        self._exit_stack = ExitStack()

    def __call__(self, camera: CameraPipeline) -> None:
        state = camera.frame_state
        assert state
        assert camera.size
        if camera.name not in self._writers:
            path = find_unused_path(self._output_directory, make_slug(camera.name), ".mp4")
            writer = VideoWriter(path, camera.size, camera.reader.fps)
            self._writers[camera.name] = self._exit_stack.enter_context(closing(writer))
        self._writers[camera.name].write_frame(draw_results(state.image, state), state.time)

    def close(self) -> None:
        self._exit_stack.close()
