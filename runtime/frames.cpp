#include "frames.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <opencv2/videoio.hpp>
#include <regex>
#include <stdexcept>
#include <vector>

namespace edgefsl {
namespace {

constexpr int kLargeImageSide = 1536;  // pixels; from this size, the last step is INTER_AREA
constexpr int kMinFullRangeSample = 1 << 14;  // a 16-bit image with no sample this high may have 14 bits or fewer

#ifdef __linux__
constexpr int kCameraBackend = cv::CAP_V4L2;  // GStreamer has priority, and may open a webcam in its slowest mode
#else
constexpr int kCameraBackend = cv::CAP_ANY;
#endif

cv::VideoCapture open_stream(const std::string& source) {
  const std::string bgr_sink = " ! videoconvert ! video/x-raw,format=BGR ! appsink";
  std::smatch match;
  if (std::regex_match(source, match, std::regex(R"((?:/dev/video)?(\d{1,4}))"))) {
    return cv::VideoCapture(std::stoi(match[1]), kCameraBackend);
  }
  if (std::regex_match(source, match, std::regex(R"(csi://(\d+))"))) {
    return cv::VideoCapture("nvarguscamerasrc sensor-id=" + match[1].str() +
                                " ! video/x-raw(memory:NVMM),width=1280,height=720,framerate=30/1 ! nvvidconv"
                                " ! video/x-raw,format=BGRx" + bgr_sink + " drop=true max-buffers=1 sync=false",
                            cv::CAP_GSTREAMER);
  }
  if (std::regex_search(source, std::regex(R"(^\w+://)"))) return cv::VideoCapture(source);
  if (source.find('!') == std::string::npos) throw std::runtime_error("no such file.");
  return cv::VideoCapture(source + (source.find("appsink") == std::string::npos ? bgr_sink : ""), cv::CAP_GSTREAMER);
}

// Halves `image` until it is under twice `size`, then interpolates. A single bilinear step would alias fine texture.
cv::Mat resize_by_halving(cv::Mat image, cv::Size size) {
  while (image.rows >= 2 * size.height || image.cols >= 2 * size.width) {
    const int y_factor = image.rows >= 2 * size.height ? 2 : 1, x_factor = image.cols >= 2 * size.width ? 2 : 1;
    const cv::Size halved_size(image.cols / x_factor, image.rows / y_factor);
    cv::Mat halved;
    cv::resize(image(cv::Rect(0, 0, halved_size.width * x_factor, halved_size.height * y_factor)), halved, halved_size);
    image = halved;
  }
  cv::Mat result;
  cv::resize(image, result, size);
  return result;
}

// Returns the maxval of a PGM or PPM file, or 0 for any other format.
long read_pnm_maxval(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (file.get() != 'P') return 0;
  file.ignore();  // the digit of the magic number
  long field = 0;
  for (int index = 0; index < 3; ++index) {  // width, height, maxval
    while ((file >> std::ws).peek() == '#') file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    file >> field;
  }
  return field;
}

// Throws unless the `samples` of the file `path` span their type's range, which is how OpenCV converts them to 8 bits.
// The Python package scales the other files by their declared or inferred bit depth.
void require_full_range(const cv::Mat& samples, const std::string& path) {
  const long maxval = read_pnm_maxval(path);
  bool is_full_range = maxval == 0 || maxval == 255 || maxval == 65535;
  if (samples.depth() != CV_8U) {
    std::vector<cv::Mat> channels;
    cv::split(samples, channels);
    channels.resize(samples.channels() < 3 ? 1 : 3);  // without alpha
    const auto is_bright = [](const cv::Mat& channel) { return cv::norm(channel, cv::NORM_INF) >= kMinFullRangeSample; };
    is_full_range &= samples.depth() == CV_16U && std::any_of(channels.begin(), channels.end(), is_bright);
  }
  if (!is_full_range) {
    throw std::runtime_error("expected 8-bit or full-range 16-bit samples, got another bit depth (such as 12-bit data) "
                             "or a very dark 16-bit image. Save it with 8 bits, or use `edgefsl recognize`.");
  }
}

// Decodes an image file at full resolution into 8-bit BGR, with any alpha channel composited over white.
cv::Mat read_image(const std::string& path) {
  cv::Mat image = cv::imread(path, cv::IMREAD_COLOR);
  if (image.empty()) throw std::runtime_error("the image is damaged: OpenCV cannot decode it.");
  const bool is_jpeg = std::ifstream(path, std::ios::binary).get() == 0xFF;  // no alpha channel, so no second decode
  cv::Mat bgra = is_jpeg ? cv::Mat() : cv::imread(path, cv::IMREAD_UNCHANGED);
  if (!bgra.empty()) require_full_range(bgra, path);
  if (bgra.channels() != 4) return image;
  if (bgra.depth() == CV_16U) bgra.convertTo(bgra, CV_8U, 1 / 257.0);
  cv::Mat alpha;
  cv::extractChannel(bgra, alpha, 3);
  if (cv::countNonZero(alpha != 255) == 0) return image;  // IMREAD_UNCHANGED ignores the EXIF orientation
  cv::cvtColor(alpha, alpha, cv::COLOR_GRAY2BGR);
  cv::cvtColor(bgra, image, cv::COLOR_BGRA2BGR);
  cv::multiply(~image, alpha, image, 1 / 255.0);
  return ~image;
}

}  // namespace

std::optional<cv::Rect> Zone::scale_to_frame(cv::Size size, bool rescale) const {
  const bool applies = rescale ? std::abs(frame_size.aspectRatio() / size.aspectRatio() - 1) < 0.01 : frame_size == size;
  if (!applies) return std::nullopt;
  const auto scale_x = [&](long length) { return static_cast<int>(length * size.width / frame_size.width); };
  const auto scale_y = [&](long length) { return static_cast<int>(length * size.height / frame_size.height); };
  return cv::Rect(scale_x(box.x), scale_y(box.y), std::max(1, scale_x(box.width)), std::max(1, scale_y(box.height)));
}

cv::Mat resize_to_square(cv::Mat image, int size) {
  const auto count_halvings = [&](int length) { return std::ilogb(std::max(1, length / size)); };
  const int x_halvings = count_halvings(image.cols), y_halvings = count_halvings(image.rows);
  const int early_halvings = std::min(x_halvings, y_halvings) - 1;  // the last halving follows the interpolation
  if (early_halvings > 0 && std::min(image.cols, image.rows) >= kLargeImageSide) {
    const cv::Mat halved = resize_by_halving(image, {image.cols >> early_halvings, image.rows >> early_halvings});
    cv::Mat result;
    cv::resize(halved, result, {size, size}, 0, 0, cv::INTER_AREA);
    return result;
  }
  if (early_halvings > 0) {
    image = resize_by_halving(image, {size << (x_halvings - early_halvings), size << (y_halvings - early_halvings)});
  }
  return resize_by_halving(image, {size, size});
}

std::string redact_credentials(const std::string& source) {
  if (std::error_code ignored; std::filesystem::exists(source, ignored)) return source;
  std::smatch match;
  if (std::regex_search(source, match, std::regex(R"(^\w+://)"))) {
    const std::string scheme = match.str(), remainder = match.suffix();
    const size_t authority_end = remainder.find_first_of("/?#");
    // A later @ may end a password with an unescaped / ? or #, whose beginning would parse as the host.
    if (remainder.find('@', authority_end) != std::string::npos) return scheme + "***";
    const std::string authority = remainder.substr(0, authority_end);
    const std::string address = authority.substr(authority.rfind('@') + 1);
    return scheme + (std::regex_match(address, std::regex(R"((\[[\w:.]+\]|[\w.-]*)(:\d{1,5})?)")) ? address : "***");
  }
  if (source.find('!') == std::string::npos && source.find("://") == std::string::npos) return source;
  return source.substr(0, source.find_first_of(" !=:")) + " ...";  // any property of a pipeline may be a secret
}

void read_frames(const std::string& source, const FrameCallback& callback) {
  std::error_code ignored;  // a pipeline may be longer than the maximum path length
  if (std::filesystem::is_directory(source, ignored)) throw std::runtime_error("expected a file, got a directory. Pass the files in it.");
  const bool is_file = std::filesystem::is_regular_file(source, ignored);
  if (is_file && cv::haveImageReader(source)) return callback(read_image(source), std::nullopt);
  cv::VideoCapture capture = is_file ? cv::VideoCapture(std::filesystem::absolute(source)) : open_stream(source);
#if CV_VERSION_MAJOR * 100 + CV_VERSION_MINOR >= 405
  capture.set(cv::CAP_PROP_ORIENTATION_AUTO, 1);  // apply the rotation in the container's metadata
#endif
  long frame_count = 0;
  for (cv::Mat frame; capture.read(frame); ++frame_count) {
    if (frame.channels() == 1) cv::cvtColor(frame, frame, cv::COLOR_GRAY2BGR);
    if (frame.type() != CV_8UC3) throw std::runtime_error("expected 8-bit BGR or grayscale frames.");
    callback(frame, frame_count);
  }
  if (frame_count == 0) {
    throw std::runtime_error(is_file ? "is damaged, or is not an image or video that OpenCV reads."
                                     : "returned no frame. Check that it is connected, and that nothing else uses it.");
  }
  if (!is_file && source.find('!') == std::string::npos && capture.get(cv::CAP_PROP_FRAME_COUNT) <= 0) {
    throw std::runtime_error("the stream ended.");  // a live source never ends normally; a supervisor can restart
  }
}

}  // namespace edgefsl
