from live.fixtures import camera, color_detector, launch_process, stack, start_monitor

__all__ = ["camera", "color_detector", "launch_process", "stack", "start_monitor"]
