// Loads a transport's plugin at run time, so that the core library links no network library.
#pragma once

#include <string>

#include "net/transport.hpp"

namespace ferry {

/// Loads `libferry_<name>.so` from the folder of the binary that holds this code, and never unloads it.
/// Any thread may call it. Throws an `Error` that says what is missing.
const Plugin& load_plugin(const std::string& name);

}  // namespace ferry
