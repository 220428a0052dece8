#include "backend/cuda/jit/compile_options.hpp"

#include "common/text.hpp"

namespace ferry {

std::string Recipe::describe() const {
  std::string text = concat(kernel, " of ", file);
  for (const std::string& option : options) text += concat(' ', option);
  return text;
}

Recipe recipe_for(const KernelKey& key, int architecture) {
  Recipe recipe;
  const std::string scope = concat("ferry::Scope(", static_cast<int>(key.scope), ")");
  if (key.kernel == Kernel::kDispatch) {
    recipe.file = "backend/cuda/dispatch_kernel.cu";
    recipe.kernel = concat("ferry::ferry_dispatch<", scope, ">");
  } else {
    recipe.file = "backend/cuda/combine_kernel.cu";
    recipe.kernel =
        concat("ferry::ferry_combine<", scope, ", ferry::Type(", static_cast<int>(key.type), ")>");
  }
  // Not through a stream, whose locale may put commas in a number.
  const auto option = [](const char* name, int64_t value) { return name + std::to_string(value); };
  // NVRTC refuses host functions. As device functions that nothing calls, they do no harm.
  recipe.options = {"-std=c++20",
                    "-default-device",
                    option("-arch=sm_", architecture),
                    option("-DFERRY_KEY_WIDTH=", key.width),
                    option("-DFERRY_KEY_ROW_BYTES=", key.row_bytes),
                    option("-DFERRY_KEY_SCALE_BYTES=", key.scale_bytes)};
  return recipe;
}

}  // namespace ferry
