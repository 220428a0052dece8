#include "backend/cuda/jit/compile_options.hpp"

#include "common/text.hpp"

namespace ferry {

std::string CompileOptions::describe() const {
  std::string text = concat(kernel, " of ", file);
  for (const std::string& option : options) text += concat(' ', option);
  return text;
}

CompileOptions compile_options_for(const KernelKey& key, int architecture) {
  CompileOptions compile_options;
  const bool low_latency = key.scope == Scope::kLowLatency;
  const bool combines = key.kernel == Kernel::kCombine;
  const std::string name = concat(low_latency ? "low_latency_" : "", combines ? "combine" : "dispatch");
  compile_options.file = concat("backend/cuda/", name, "_kernel.cu");
  compile_options.kernel =
      concat("ferry::ferry_", name, '<',
             low_latency ? concat(key.fast_path) : concat("ferry::Scope(", static_cast<int>(key.scope), ")"),
             combines ? concat(", ferry::Type(", static_cast<int>(key.type), ")>") : ">");
  if (key.kernel == Kernel::kPlan) {
    compile_options.file = "backend/cuda/plan_kernel.cuh";
    compile_options.kernel = concat("ferry::ferry_plan<", key.scope == Scope::kAcross ? "true>" : "false>");
  }
  // Not through a stream, whose locale may put commas in a number.
  const auto option = [](const char* name, int64_t value) { return name + std::to_string(value); };
  // NVRTC refuses host functions. As device functions that nothing calls, they do no harm.
  compile_options.options = {"-std=c++20",
                             "-default-device",
                             option("-arch=sm_", architecture),
                             option("-DFERRY_KEY_NUM_TOPK=", key.num_topk),
                             option("-DFERRY_KEY_ROW_BYTES=", key.row_bytes),
                             option("-DFERRY_KEY_SCALE_BYTES=", key.scale_bytes),
                             option("-DFERRY_KEY_LINK_DELAY_NS=", key.link_delay_ns)};
  return compile_options;
}

}  // namespace ferry
