// The rules that decide which zones apply to a source. They follow edgefsl/gallery/snapshot.py.
#pragma once

#include <filesystem>
#include <optional>
#include <regex>
#include <stdexcept>
#include <string>
#include <vector>

#include "frames.hpp"

namespace edgefsl {

struct StoredZone {
  Zone zone;
  std::optional<std::string> source_id;  // empty for a zone set on still images; nullopt for one of format 1
};

namespace detail {

inline bool is_file(const std::string& source) {
  std::error_code ignored;  // a pipeline may be longer than the maximum path length
  return std::filesystem::is_regular_file(source, ignored);
}

// Returns the result of the Python package's get_source_id, or nullopt for a URL or a pipeline. Their identifiers
// contain a digest that this program does not compute.
inline std::optional<std::string> get_source_id(const std::string& source) {
  if (is_file(source)) return std::filesystem::canonical(source).string();
  if (std::smatch match; std::regex_match(source, match, std::regex(R"((?:/dev/video)?(\d{1,4}))"))) {
    return "camera " + std::to_string(std::stoi(match[1]));
  }
  if (std::regex_match(source, std::regex(R"(csi://\d+|/dev/v4l/.+)"))) return source;
  return std::nullopt;
}

inline std::string format_zone(const StoredZone& stored) {
  const cv::Rect& box = stored.zone.box;
  return stored.zone.name + "=" + std::to_string(box.x) + "," + std::to_string(box.y) + "," +
         std::to_string(box.width) + "," + std::to_string(box.height);
}

inline std::string format_size(cv::Size size) { return std::to_string(size.width) + "x" + std::to_string(size.height); }

// The order of preference is the zone of `source_id`, a zone without a source, a format 1 zone, any other.
inline const StoredZone& find_named_zone(const std::vector<StoredZone>& stored_zones, const std::string& name,
                                         const std::string& source_id) {
  for (const auto& preferred_id : std::vector<std::optional<std::string>>{source_id, "", std::nullopt}) {
    for (const StoredZone& stored : stored_zones) {
      if (stored.zone.name == name && stored.source_id == preferred_id) return stored;
    }
  }
  const StoredZone* match = nullptr;
  for (const StoredZone& stored : stored_zones) {
    if (stored.zone.name != name) continue;
    if (match && (match->zone.box != stored.zone.box || match->zone.frame_size != stored.zone.frame_size)) {
      throw std::runtime_error("several sources have a zone named '" + name + "': " + format_zone(*match) + " and " +
                               format_zone(stored) + ". Pass the box too, as NAME=x,y,width,height.");
    }
    match = &stored;
  }
  if (!match) throw std::runtime_error("there is no zone named '" + name + "'. NAME=x,y,width,height defines one.");
  return *match;
}

inline Zone resolve_zone_spec(const std::vector<StoredZone>& stored_zones, const std::string& spec,
                              const std::string& source_id, cv::Size frame_size) {
  if (std::smatch match;
      std::regex_match(spec, match, std::regex(R"((?:([^=]+)=)?(\d{1,6}), *(\d{1,6}), *(\d{1,6}), *(\d{1,6}))"))) {
    const cv::Rect box(std::stoi(match[2]), std::stoi(match[3]), std::stoi(match[4]), std::stoi(match[5]));
    if (box.empty() || (box & cv::Rect({0, 0}, frame_size)) != box) {
      throw std::runtime_error("expected a non-empty zone inside the " + format_size(frame_size) + " frame, got " +
                               spec + ".");
    }
    return {match[1].matched ? match[1].str() : "zone", box, frame_size};
  }
  const Zone& zone = find_named_zone(stored_zones, spec, source_id).zone;
  const auto box = zone.scale_to_frame(frame_size, true);
  if (!box) {
    throw std::runtime_error("zone '" + spec + "' was set on a " + format_size(zone.frame_size) + " frame, and this " +
                             format_size(frame_size) + " one has another aspect ratio. Pass NAME=x,y,width,height.");
  }
  return {zone.name, *box, frame_size};
}

inline std::vector<Zone> select_source_zones(const std::vector<StoredZone>& stored_zones,
                                             const std::optional<std::string>& source_id, cv::Size frame_size) {
  std::vector<Zone> zones;
  for (const StoredZone& stored : stored_zones) {
    if (stored.source_id != source_id) continue;
    if (const auto box = stored.zone.scale_to_frame(frame_size, true)) {
      zones.push_back({stored.zone.name, *box, frame_size});
    }
  }
  return zones;
}

// A zone of a URL or pipeline may belong to the current one, so neither using it nor ignoring it is a safe default.
inline void reject_stream_zones(const std::vector<StoredZone>& stored_zones, cv::Size frame_size) {
  const std::regex stream_id(R"((pipeline|[^/]+://.*)#[0-9a-f]{8})");
  for (const StoredZone& stored : stored_zones) {
    if (stored.source_id && std::regex_match(*stored.source_id, stream_id) &&
        stored.zone.scale_to_frame(frame_size, true)) {
      throw std::runtime_error("zone " + format_zone(stored) + " belongs to " + *stored.source_id +
                               ", which may be this source. Pass --zone NAME, or --whole-frame.");
    }
  }
}

}  // namespace detail

// Returns the zones for the frames of `source`, scaled to `frame_size`. No zones means the whole frame.
// `zone_specs` (NAME or NAME=x,y,width,height) apply to any source. Without them, a still image has no zones, a video
// file has its own, and a live source has its own or else those of format 1.
// Throws std::runtime_error if a spec does not fit the frame, or if the selection is ambiguous.
inline std::vector<Zone> select_zones(const std::vector<StoredZone>& stored_zones,
                                      const std::vector<std::string>& zone_specs, const std::string& source,
                                      cv::Size frame_size, bool is_still_image) {
  using namespace detail;
  const std::optional<std::string> source_id = get_source_id(source);
  std::vector<Zone> zones;
  for (const std::string& spec : zone_specs) {
    zones.push_back(resolve_zone_spec(stored_zones, spec, source_id.value_or(""), frame_size));
  }
  if (!zones.empty() || is_still_image) return zones;
  if (source_id) {
    zones = select_source_zones(stored_zones, source_id, frame_size);
  } else {
    reject_stream_zones(stored_zones, frame_size);
  }
  return zones.empty() && !is_file(source) ? select_source_zones(stored_zones, std::nullopt, frame_size) : zones;
}

}  // namespace edgefsl
