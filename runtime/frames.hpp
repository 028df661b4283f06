// Image decoding, resizing and zones. They mirror the Python package, and ctest compares the two.
#pragma once

#include <functional>
#include <opencv2/core.hpp>
#include <optional>
#include <string>

namespace edgefsl {

struct Zone {
  std::string name;
  cv::Rect box;
  cv::Size frame_size;  // of the frame on which `box` was defined

  // Returns `box` on a frame of `size`, or nullopt if the size (with `rescale`, the aspect ratio) differs.
  std::optional<cv::Rect> scale_to_frame(cv::Size size, bool rescale) const;
};

using FrameCallback = std::function<void(const cv::Mat& bgr, std::optional<long> frame_index)>;

// Resizes the whole image to `size` x `size`, without cropping.
cv::Mat resize_to_square(cv::Mat image, int size);

// Returns `source` without secrets: a URL as scheme, host and port, and a pipeline as its first element's name.
std::string redact_credentials(const std::string& source);

// Calls `callback` once for an image file, with no frame index, or for each frame of a video, camera, URL or pipeline.
void read_frames(const std::string& source, const FrameCallback& callback);

}  // namespace edgefsl
