# Run with -P: writes OUTPUT, a C++ file that holds the text of FILES, which lie under ROOT's src or include.
set(entries "")
foreach(file IN LISTS FILES)
  file(READ ${ROOT}/${file} text)
  string(REGEX MATCH "/(.*)" name ${file})
  string(APPEND entries "    {\"${CMAKE_MATCH_1}\", R\"ferry_file(${text})ferry_file\"},\n")
endforeach()

file(WRITE ${OUTPUT} "#include \"backend/cuda/jit/kernel_source.hpp\"

std::span<const ferry::SourceFile> ferry::embedded_files() {
  static constexpr SourceFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
