// Stands in for NVRTC: g++ compiles the kernel, after kernel.h, to a shared object.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string_view>

#include "cards.h"

namespace {

// Values of nvrtcResult.
enum { COMPILED = 0, INVALID_OPTION = 5, NOT_COMPILED = 6, INTERNAL_ERROR = 11 };

// Contraction is off so that a sum has the same bits in whichever kernel it is written.
constexpr char COMPILER[] =
    "g++ -x c++ -std=c++17 -O1 -march=native -pipe -w -shared -fPIC -nostdlib -s -fvisibility=hidden "
    "-fno-gnu-unique -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables -fno-stack-protector "
    "-fno-strict-aliasing -fno-math-errno -ffp-contract=off -fsanitize=alignment,bounds "
    "-fno-sanitize-recover=all -include '" EMULATOR_FOLDER "/kernel.h'";

struct Program {
    // The file's name is that of its entry point, with an extension.
    std::string file, source, object, log;
};

std::string take_file(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    std::string contents(std::istreambuf_iterator<char>(file), {});
    unlink(path.c_str());
    return contents;
}

}  // namespace

EXPORT int nvrtcVersion(int* major, int* minor) {
    // A copy of this library can stand in for an older NVRTC.
    Dl_info self;
    dladdr(COMPILER, &self);
    bool older = std::string_view(self.dli_fname).ends_with(".12");
    // No real release has this number, so that caches never mix the two kinds of module.
    return *major = older ? 12 : 13, *minor = 999, COMPILED;
}

EXPORT int nvrtcCreateProgram(Program** program, const char* source, const char* file, int,
                              const char* const*, const char* const*) {
    return *program = new Program{file, source, "", ""}, COMPILED;
}

EXPORT int nvrtcDestroyProgram(Program** program) { return delete *program, COMPILED; }

EXPORT int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
    bool for_these_cards = false;
    for (int index = 0; index < count; index++)
        for_these_cards |= !strcmp(options[index], "--gpu-architecture=sm_86");
    if (!for_these_cards) return program->log = "the emulated cards are sm_86", INVALID_OPTION;

    std::string path = EMULATOR_FOLDER "/kernel-XXXXXX";
    int file = mkstemp(path.data());
    if (file < 0) return program->log = "cannot write in " EMULATOR_FOLDER, INTERNAL_ERROR;
    close(file);
    std::string entry = program->file.substr(0, program->file.rfind('.'));
    std::ofstream(path) << "#line 1 \"" << program->file << "\"\n"
                        << program->source << "\nEMULATED_ENTRY(" << entry << ")\n";
    std::string command = COMPILER + (" '" + path + "' -o '" + path + ".so' 2>'" + path + ".log'");
    int status = system(command.c_str());
    program->object = take_file(path + ".so"), program->log = take_file(path + ".log");
    unlink(path.c_str());
    program->object += program->source + '\0';
    return status == 0 ? COMPILED : NOT_COMPILED;
}

EXPORT int nvrtcGetCUBINSize(Program* program, size_t* bytes) {
    return *bytes = program->object.size(), COMPILED;
}

EXPORT int nvrtcGetCUBIN(Program* program, char* cubin) {
    return program->object.copy(cubin, program->object.size()), COMPILED;
}

EXPORT int nvrtcGetProgramLogSize(Program* program, size_t* bytes) {
    return *bytes = program->log.size() + 1, COMPILED;
}

EXPORT int nvrtcGetProgramLog(Program* program, char* log) {
    return strcpy(log, program->log.c_str()), COMPILED;
}
