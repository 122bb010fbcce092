// Walks a GGUF's array of strings, each a u64 length and that many bytes. A vocabulary has hundreds
// of thousands, which would take Python longer than the rest of opening a model.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

namespace hybridload {

// Calls visit(string) for each, and returns the bytes that they take; nothing if `data` ends first.
std::optional<size_t> walk_strings(std::span<const uint8_t> data, size_t count, const auto& visit) {
  std::span<const uint8_t> rest = data;
  for (size_t index = 0; index < count; ++index) {
    uint64_t length;
    if (rest.size() < sizeof length) return std::nullopt;
    std::memcpy(&length, rest.data(), sizeof length);
    rest = rest.subspan(sizeof length);
    if (rest.size() < length) return std::nullopt;
    visit(std::string_view(reinterpret_cast<const char*>(rest.data()), length));
    rest = rest.subspan(length);
  }
  return data.size() - rest.size();
}

}  // namespace hybridload
