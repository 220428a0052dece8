// Loads a transport's plugin at run time, so that the core library links no network library.
#include <cctype>
#include <map>
#include <mutex>

#include "bootstrap/dynamic_library.hpp"
#include "bootstrap/signal_guard.hpp"
#include "net/transport_selection.hpp"

namespace ferry {
namespace {

const Plugin& open_plugin(const std::string& name) {
  if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
    throw Error(concat('"', name, "\" is not the name of a plugin; use one such as \"libfabric\""));
  }
  const std::filesystem::path folder = folder_of(&open_plugin);
  if (folder.empty()) {
    throw Error("Ferry cannot find its own binary, beside which its plugins lie; link it dynamically");
  }
  const std::string path = folder / concat("libferry_", name, ".so");
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    std::string option = name;
    for (char& character : option) character = static_cast<char>(std::toupper(character));
    throw Error(concat("this build of Ferry has no ", name, " plugin (", path, " is missing); install ", name,
                       ", and build Ferry again with -DFERRY_", option, "=ON"));
  }

  // Debian's libfabric links libinfinipath, which takes over SIGINT, SIGTERM and SIGSEGV as it loads.
  const SignalGuard guard;
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const char* cause = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
    throw Error(concat("the ", name, " plugin cannot be loaded: ", cause, "; install ", name,
                       ", or add its folder to LD_LIBRARY_PATH"));
  }
  const Plugin* (*entry)() = Symbol{dlsym(library, "ferry_plugin")};
  const Plugin* plugin = entry == nullptr ? nullptr : entry();
  if (plugin == nullptr) throw Error(concat(path, " is not a Ferry plugin; install Ferry again"));
  if (plugin->version != Plugin::kVersion) {
    throw Error(concat(path, " has interface version ", plugin->version, ", and this Ferry needs ",
                       Plugin::kVersion, "; install both from one build"));
  }
  return *plugin;
}

}  // namespace

const Plugin& load_plugin(const std::string& name) {
  static std::mutex mutex;
  static std::map<std::string, const Plugin*> loaded;
  const std::lock_guard lock(mutex);
  const Plugin*& plugin = loaded[name];
  if (plugin == nullptr) plugin = &open_plugin(name);
  return *plugin;
}

}  // namespace ferry
