// The kernels' source, as the library carries it.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace ferry {

struct SourceFile {
  const char* name;  ///< As `#include` spells it.
  const char* text;
};

/// Ferry's own files. cmake/Embed.cmake writes the definition.
std::span<const SourceFile> embedded_files();

/// Those, and stand-ins for the standard headers that they include.
std::vector<SourceFile> kernel_source();

std::string checksum_of(std::span<const SourceFile> files);

}  // namespace ferry
