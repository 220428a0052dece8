#include "backend/cuda/jit/nvrtc.hpp"

#include <memory>
#include <utility>

#include "common/settings.hpp"

namespace ferry {
namespace {

using std::filesystem::path;

/// The oldest supported version, as in cmake/Cuda.cmake.
constexpr std::pair kOldest{12, 8};

/// The empty folder leaves the search to the dynamic loader, which also finds a copy that PyTorch has loaded.
std::vector<path> folders_to_search(int major) {
  std::vector<path> folders{path()};
  // pip puts NVIDIA's wheels beside Ferry's package.
  if (const path own = folder_of(&folders_to_search); own.filename() == "ferry_ep") {
    folders.push_back(own.parent_path() / concat("nvidia/cu", major, "/lib"));
    folders.push_back(own.parent_path() / "nvidia/cuda_nvrtc/lib");
  }
  folders.push_back(path(cuda_home()) / "lib64");
  return folders;
}

std::pair<int, int> version_of(void* library) {
  int (*read)(int*, int*) = find_symbol(library, "nvrtcVersion", "NVRTC");
  std::pair version{0, 0};
  read(&version.first, &version.second);
  return version;
}

void* open_library(int newest_major) {
  for (int major = newest_major; major >= kOldest.first; --major) {
    for (const path& folder : folders_to_search(major)) {
      void* library = dlopen((folder / concat("libnvrtc.so.", major)).c_str(), RTLD_NOW | RTLD_LOCAL);
      if (library == nullptr) continue;
      if (version_of(library) >= kOldest) return library;
      dlclose(library);
    }
  }
  throw Error(concat("no libnvrtc of CUDA ", kOldest.first, '.', kOldest.second, " to ", newest_major,
                     ".x was found; install NVRTC, or set CUDA_HOME"));
}

}  // namespace

Nvrtc::Nvrtc(int newest_major) : library_(open_library(newest_major)), version_(version_of(library_)) {
  // NVRTC opens its builtins library by name, which fails in a folder that the loader does not search.
  dlopen((folder_of(create_) / concat("libnvrtc-builtins.so.", version())).c_str(), RTLD_NOW | RTLD_LOCAL);
}

std::string Nvrtc::version() const { return concat(version_.first, '.', version_.second); }

std::string Nvrtc::compile(const CompileOptions& compile_options, std::span<const SourceFile> files) const {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const SourceFile& file : files) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  Program* program = nullptr;
  check(create_(&program, concat("#include \"", compile_options.file, "\"\n").c_str(), "ferry.cu",
                static_cast<int>(files.size()), texts.data(), names.data()),
        "take the source");
  const std::unique_ptr<Program*, int (*)(Program**)> owner(&program, destroy_);
  check(add_name_(program, compile_options.kernel.c_str()), "take the kernel's name");

  std::vector<const char*> options;
  // Later versions would keep a second copy, in the driver's cache.
  if (version_ > kOldest) options.push_back("--no-cache");
  for (const std::string& option : compile_options.options) options.push_back(option.c_str());
  if (const int code = compile_(program, static_cast<int>(options.size()), options.data()); code != 0) {
    throw Error(
        concat("NVRTC ", version(), " failed with ", error_string_(code), ": ", first_error(program)));
  }

  const char* symbol = nullptr;
  check(lowered_name_(program, compile_options.kernel.c_str(), &symbol), "name the kernel");
  std::size_t bytes = 0;
  check(cubin_size_(program, &bytes), "measure the cubin");
  std::string cubin(bytes, '\0');
  check(cubin_(program, cubin.data()), "return the cubin");
  return concat(symbol, '\0', cubin);
}

void Nvrtc::check(int code, const char* action) const {
  if (code != 0) throw Error(concat("NVRTC ", version(), " could not ", action, ": ", error_string_(code)));
}

std::string Nvrtc::first_error(Program* program) const {
  std::size_t bytes = 0;
  check(log_size_(program, &bytes), "measure its log");
  std::vector<char> log(bytes + 1);
  check(log_(program, log.data()), "return its log");
  std::istringstream lines(log.data());
  std::string first;
  for (std::string line; std::getline(lines, line);) {
    if (line.find("error") != std::string::npos) return line;
    if (first.empty()) first = line;
  }
  return first;
}

}  // namespace ferry
