// A frozen recognizer, as `edgefsl export --gallery` writes it. Its graph includes the classifier.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <opencv2/core.hpp>
#include <optional>
#include <string>
#include <vector>

#include "frames.hpp"
#include "zone_selection.hpp"

namespace edgefsl {

enum class Engine { Auto, TensorRT, OnnxRuntime };

struct Match {
  std::optional<std::string> label;  // empty for unknown
  std::string nearest;
  float score;
};

class FrozenRecognizer {
 public:
  FrozenRecognizer(const std::string& path, Engine engine);

  Match classify_image(const cv::Mat& bgr);
  double get_threshold() const { return threshold_; }
  const std::vector<StoredZone>& get_zones() const { return zones_; }

 private:
  Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR, "edgefsl"};
  Ort::Session session_{nullptr};
  std::vector<std::string> class_names_;
  std::vector<StoredZone> zones_;
  int input_size_ = 0;
  double threshold_ = 0;
};

}  // namespace edgefsl
