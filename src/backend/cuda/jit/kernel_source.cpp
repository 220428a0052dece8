// Assembles the files that NVRTC is given.
#include "backend/cuda/jit/kernel_source.hpp"

#include "backend/cuda/jit/kernel_cache.hpp"
#include "common/text.hpp"

namespace ferry {

std::vector<SourceFile> kernel_source() {
  std::vector<SourceFile> files(embedded_files().begin(), embedded_files().end());
  for (const char* name : {"bit", "cstddef", "cstdint", "cstring", "functional", "memory", "type_traits"}) {
    files.push_back({name, "#include \"backend/cuda/jit/standard.cuh\"\n"});
  }
  return files;
}

std::string checksum_of(std::span<const SourceFile> files) {
  std::string all;
  for (const SourceFile& file : files) all += concat(file.name, '\0', file.text, '\0');
  return checksum(all);
}

}  // namespace ferry
