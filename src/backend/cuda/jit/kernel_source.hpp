// The kernels' source text, which is embedded in the library so that the JIT can compile it.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace ferry {

struct SourceFile {
  const char* name;  ///< The name as `#include` spells it.
  const char* text;
};

/// Returns Ferry's own files. cmake/Embed.cmake generates the definition.
std::span<const SourceFile> embedded_files();

/// Returns the embedded files, and substitutes for the standard headers that they include.
std::vector<SourceFile> kernel_source();

std::string checksum_of(std::span<const SourceFile> files);

}  // namespace ferry
