// Stands in for NVRTC. It builds kernels for the host, and leaves their sources for the real one.
#include <nvrtc.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

struct _nvrtcProgram { std::string source, path; };

// No real NVRTC has this version, which is part of the cache's keys.
nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 999, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int* all) { return *all = 90, NVRTC_SUCCESS; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* made, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  const std::string name = std::to_string(std::hash<std::string>()(source));
  return *made = new _nvrtcProgram{source, FOLDER "/kernels/" + name}, NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const*) {
  const std::string own = program->path + "-" + std::to_string(gettid());
  FILE* file = fopen((own + ".part").c_str(), "w");
  fputs(program->source.c_str(), file), fclose(file);
  rename((own + ".part").c_str(), (program->path + ".cu").c_str());
  const std::string command = "LD_PRELOAD= " COMPILE " -DSOURCE='\"" + program->path + ".cu\"' -o '" + own + "'";
  const bool failed = system(command.c_str()) || rename(own.c_str(), program->path.c_str());
  return failed ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return *size = program->path.size() + 1, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  return strcpy(cubin, program->path.c_str()), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return nvrtcGetCUBINSize(program, size);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) { return nvrtcGetCUBIN(program, log); }
