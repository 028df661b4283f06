"""edgefsl run"""

from typing import TYPE_CHECKING, Annotated

import typer

from edgefsl.cli.live_options import LiveOptions, add_live_options, build_settings, run_until_signal
from edgefsl.errors import InputError

if TYPE_CHECKING:
    from edgefsl.live.camera_pipeline import CameraPipeline
    from edgefsl.live.monitor import Monitor, Observer


@add_live_options
def run(
    options: LiveOptions,
    preview: Annotated[bool, typer.Option("--preview", help="Show each camera in a window.")] = False,
) -> None:
    """Recognize cameras or videos continuously, and emit an event whenever a label changes or an object passes."""
    settings = build_settings(options, has_console=False)
    if preview:
        from edgefsl.cli.preview import has_gui

        if not has_gui():
            raise InputError(
                "there is no display, or this OpenCV has no GUI support. Use `edgefsl serve`, or --save DIR."
            )
    with run_until_signal(settings, options.as_json) as monitor:
        if preview:
            monitor.observers.append(_create_window_observer(monitor))
        monitor.run_loop()


def _create_window_observer(monitor: "Monitor") -> "Observer":
    import cv2

    from edgefsl.cli.preview import poll_quit_key
    from edgefsl.imaging.preprocessing import resize_to_fit
    from edgefsl.live.frame_drawing import draw_results

    for name in monitor.cameras:
        cv2.namedWindow(f"edgefsl: {name}", cv2.WINDOW_AUTOSIZE | cv2.WINDOW_GUI_NORMAL)

    def show_frame(camera: "CameraPipeline") -> None:
        state = camera.frame_state
        assert state
        cv2.imshow(f"edgefsl: {camera.name}", resize_to_fit(draw_results(state.image, state), 960, 600))
        if poll_quit_key():
            monitor.stop()

    return show_frame
