#include "frozen.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace edgefsl {
namespace {

constexpr int kFormatVersion = 1;
constexpr int kMaxThreadCount = 4;  // these networks are too small to benefit from more

bool has_tensorrt() {
  const auto providers = Ort::GetAvailableProviders();
  return std::find(providers.begin(), providers.end(), "TensorrtExecutionProvider") != providers.end();
}

std::filesystem::path get_cache_directory() {
  const auto get_env_path = [](const char* name) {
    return std::filesystem::path(std::getenv(name) ? std::getenv(name) : "");
  };
  if (!get_env_path("EDGEFSL_CACHE").empty()) return get_env_path("EDGEFSL_CACHE");
  const auto xdg_cache = get_env_path("XDG_CACHE_HOME");
  return (xdg_cache.empty() ? get_env_path("HOME") / ".cache" : xdg_cache) / "edgefsl";
}

// The provider's cache key ignores the weights, so each frozen file has a separate cache directory.
void add_tensorrt_provider(Ort::SessionOptions& options, const std::string& id, const std::string& precision) {
  const std::string version = OrtGetApiBase()->GetVersionString();
  const auto cache = get_cache_directory() / "runner" / (std::to_string(std::hash<std::string>{}(id)) + "-" + version);
  std::filesystem::create_directories(cache);
  const std::array keys{"trt_engine_cache_enable", "trt_engine_cache_path", "trt_fp16_enable", "trt_int8_enable"};
  const std::array values{"1", cache.c_str(), precision == "fp16" ? "1" : "0", precision == "int8" ? "1" : "0"};

  const OrtApi& api = Ort::GetApi();
  OrtTensorRTProviderOptionsV2* created = nullptr;
  Ort::ThrowOnError(api.CreateTensorRTProviderOptions(&created));
  const std::unique_ptr<OrtTensorRTProviderOptionsV2, decltype(api.ReleaseTensorRTProviderOptions)> tensorrt(
      created, api.ReleaseTensorRTProviderOptions);
  Ort::ThrowOnError(api.UpdateTensorRTProviderOptions(tensorrt.get(), keys.data(), values.data(), keys.size()));
  options.AppendExecutionProvider_TensorRT_V2(*tensorrt);
}

}  // namespace

FrozenRecognizer::FrozenRecognizer(const std::string& path, Engine engine) {
  if (engine == Engine::TensorRT && !has_tensorrt()) {
    throw std::runtime_error(
        "this ONNX Runtime has no TensorRT provider. Build ONNX Runtime with --use_tensorrt --build_shared_lib, then "
        "rebuild this runner with -DONNXRUNTIME_ROOT=DIRECTORY. To use the CPU, pass --engine onnxruntime.");
  }
  if (!std::filesystem::is_regular_file(path)) {
    throw std::runtime_error(path + " is not a file. Create one with: edgefsl export --gallery FILE --out frozen.onnx");
  }
  environment_.DisableTelemetryEvents();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(std::min(cv::getNumberOfCPUs(), kMaxThreadCount));
  options.AddConfigEntry("session.force_spinning_stop", "1");  // no busy waiting between frames
  try {
    session_ = Ort::Session(environment_, path.c_str(), options);
  } catch (const Ort::Exception& error) {
    throw std::runtime_error(path + " is damaged, or is not an ONNX file (" + error.what() + ")");
  }

  const Ort::ModelMetadata metadata = session_.GetModelMetadata();
  Ort::AllocatorWithDefaultOptions allocator;
  if (metadata.LookupCustomMetadataMapAllocated("edgefsl_deepstream", allocator)) {
    throw std::runtime_error(path + " has a float input for DeepStream, and this runner expects a uint8 input. "
                                    "Export the gallery again without --deepstream.");
  }
  const auto read_metadata = [&](const char* key) {
    const auto text = metadata.LookupCustomMetadataMapAllocated(key, allocator);
    const auto value = nlohmann::json::parse(text ? text.get() : "", nullptr, false);
    if (value.is_discarded()) {
      throw std::runtime_error(path + " is not a frozen recognizer. Create one with: edgefsl export --gallery FILE");
    }
    return value;
  };
  if (read_metadata("edgefsl_frozen").get<int>() > kFormatVersion) {
    throw std::runtime_error(path + " was frozen by a newer edgefsl. Build the runner from that release.");
  }
  class_names_ = read_metadata("names").get<std::vector<std::string>>();
  input_size_ = read_metadata("input_size").get<int>();
  threshold_ = read_metadata("threshold").get<double>();
  for (const auto& zone : read_metadata("zones")) {
    const auto read_int = [&](const char* key) { return zone.at(key).get<int>(); };
    StoredZone stored{{zone.at("name").get<std::string>(),
                       {read_int("x"), read_int("y"), read_int("width"), read_int("height")},
                       {zone.at("frame").at(0).get<int>(), zone.at("frame").at(1).get<int>()}},
                      std::nullopt};
    if (zone.contains("source")) {
      stored.source_id = zone.at("source").is_null() ? "" : zone.at("source").get<std::string>();
    }
    zones_.push_back(stored);
  }

  if (engine == Engine::OnnxRuntime || !has_tensorrt()) {
    std::cerr << "Engine: ONNX Runtime, on the CPU.\n";
    return;
  }
  std::cerr << "Engine: TensorRT. The first run of a file builds its engine, which can take minutes.\n";
  add_tensorrt_provider(options, read_metadata("id").get<std::string>(), read_metadata("precision").get<std::string>());
  session_ = Ort::Session(environment_, path.c_str(), options);
}

Match FrozenRecognizer::classify_image(const cv::Mat& bgr) {
  const cv::Mat pixels = resize_to_square(bgr, input_size_);
  const std::array<int64_t, 4> shape{1, input_size_, input_size_, 3};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto image = Ort::Value::CreateTensor<uint8_t>(memory, pixels.data, pixels.total() * 3, shape.data(), 4);
  const char* input = "image";
  const std::array output_names{"label", "nearest", "score"};
  const auto outputs =
      session_.Run(Ort::RunOptions{nullptr}, &input, &image, 1, output_names.data(), output_names.size());

  const int32_t label = *outputs[0].GetTensorData<int32_t>(), nearest = *outputs[1].GetTensorData<int32_t>();
  const float score = *outputs[2].GetTensorData<float>();
  if (!std::isfinite(score)) throw std::runtime_error("expected a finite score, got " + std::to_string(score) + ".");
  return {label < 0 ? std::nullopt : std::optional(class_names_.at(label)), class_names_.at(nearest), score};
}

}  // namespace edgefsl
