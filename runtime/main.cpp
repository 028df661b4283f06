// edgefsl-runner: the JSON Lines of `edgefsl recognize --json`, with no Python.
#include <cstdlib>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <opencv2/core/utils/logger.hpp>
#include <string>
#include <vector>

#include "frames.hpp"
#include "frozen.hpp"
#include "zone_selection.hpp"

namespace {

constexpr const char* kUsage =
    "usage: edgefsl-runner FROZEN.onnx SOURCE... [--engine auto|tensorrt|onnxruntime]\n"
    "                      [--zone NAME[=x,y,width,height]]... [--whole-frame]\n"
    "A source is an image, a video, a camera index, a URL, csi://0 or a GStreamer pipeline.\n"
    "A stored zone applies to the video or camera on which it was set, and to others only with --zone.\n";

int report_usage_error(const std::string& message) {
  std::cerr << "error: " << message << "\n" << kUsage;
  return 2;
}

std::string serialize_json(const nlohmann::json& value) {
  return value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

void recognize_source(edgefsl::FrozenRecognizer& recognizer, const std::string& source,
                      const std::vector<std::string>& zone_specs, bool whole_frame) {
  const std::string name = edgefsl::redact_credentials(source);
  std::vector<edgefsl::Zone> zones;
  cv::Size frame_size;  // for which `zones` were selected
  edgefsl::read_frames(source, [&](const cv::Mat& image, std::optional<long> frame_index) {
    const auto print_match = [&](const cv::Mat& region, const nlohmann::json& zone) {
      const edgefsl::Match match = recognizer.classify_image(region);
      // Written field by field to keep the key order: JetPack 5's nlohmann/json 3.7 has no ordered_json.
      std::cout << "{\"source\":" << serialize_json(name);
      if (frame_index) std::cout << ",\"frame\":" << *frame_index;
      std::cout << ",\"label\":" << (match.label ? serialize_json(*match.label) : "null")
                << ",\"nearest\":" << serialize_json(match.nearest) << ",\"score\":" << serialize_json(match.score)
                << ",\"threshold\":" << serialize_json(recognizer.get_threshold())
                << ",\"zone\":" << serialize_json(zone) << "}" << std::endl;
    };
    if (!whole_frame && image.size() != frame_size) {
      frame_size = image.size();
      zones = edgefsl::select_zones(recognizer.get_zones(), zone_specs, source, frame_size, !frame_index.has_value());
    }
    for (const edgefsl::Zone& zone : zones) print_match(image(zone.box), zone.name);
    if (zones.empty()) print_match(image, nullptr);
  });
}

}  // namespace

int main(int argc, char** argv) {
  using edgefsl::Engine;
  const std::map<std::string, Engine> engines{
      {"auto", Engine::Auto}, {"tensorrt", Engine::TensorRT}, {"onnxruntime", Engine::OnnxRuntime}};
  Engine engine = Engine::Auto;
  bool whole_frame = false;
  std::vector<std::string> paths, zone_specs;
  for (int index = 1; index < argc; ++index) {
    const std::string argument = argv[index];
    if (argument == "--help" || argument == "-h") {
      std::cout << kUsage;
      return 0;
    } else if (argument == "--engine") {
      if (++index == argc || !engines.count(argv[index])) {
        return report_usage_error("--engine expects auto, tensorrt or onnxruntime.");
      }
      engine = engines.at(argv[index]);
    } else if (argument == "--zone") {
      if (++index == argc) return report_usage_error("--zone expects NAME or NAME=x,y,width,height.");
      zone_specs.push_back(argv[index]);
    } else if (argument == "--whole-frame") {
      whole_frame = true;
    } else if (argument.rfind("--", 0) != 0) {
      paths.push_back(argument);
    } else if (argument != "--json") {  // accepted for compatibility with `recognize`: the output is always JSON
      return report_usage_error("unknown option " + argument + ".");
    }
  }
  if (whole_frame && !zone_specs.empty()) return report_usage_error("expected --zone or --whole-frame, got both.");
  if (paths.size() < 2) return report_usage_error("expected a frozen recognizer and at least one source.");

  // OpenCV's and FFmpeg's log messages duplicate the errors below, and include URL passwords.
  cv::utils::logging::setLogLevel(cv::utils::logging::LOG_LEVEL_SILENT);
  setenv("OPENCV_FFMPEG_LOGLEVEL", "-8", 0);
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
  int exit_code = 0;
  try {
    edgefsl::FrozenRecognizer recognizer(paths[0], engine);
    for (auto source = paths.begin() + 1; source != paths.end(); ++source) {
      try {
        recognize_source(recognizer, *source, zone_specs, whole_frame);
      } catch (const std::exception& error) {  // continue with the remaining sources
        std::cerr << "error: " << edgefsl::redact_credentials(*source) << ": " << error.what() << "\n";
        exit_code = 1;
      }
    }
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
  return exit_code;
}
