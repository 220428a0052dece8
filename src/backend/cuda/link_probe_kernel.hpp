// The kernel that times a link, for `cudaLaunchKernel`. It takes only its call.
#pragma once

namespace ferry {

const void* link_probe_kernel();

}  // namespace ferry
