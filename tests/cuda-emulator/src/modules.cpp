// The driver's modules and launches. A module is a shared object that nvrtc.cpp has made.

#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>

#include "grid.h"
#include "memory.h"
#include "streams.h"

using namespace emulated;

namespace {

// A module has one kernel, so this stands for both.
struct Function {
    const Entry* entry;
    Card* card;
    unsigned most_dynamic_bytes;
    std::shared_ptr<std::vector<char>> variables;
    // Its launches do nothing.
    bool broken;

    // The linker pads it to end at a multiple of 8, even if it is empty.
    unsigned static_bytes() const { return (entry->shared_end - entry->shared_begin) / 8 * 8; }
};

const Entry* load(std::string_view object) {
    // Kernels call into this library, which the host has loaded for itself only.
    Dl_info self;
    dladdr(&api_lock, &self);
    dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);

    // The loader knows a library by its name, so none may be used twice.
    static int loaded = 0;
    std::string path = EMULATOR_FOLDER "/module-" + std::to_string(loaded++) + "-XXXXXX";
    int file = mkstemp(path.data());
    bool written = file >= 0 && write(file, object.data(), object.size()) == ssize_t(object.size());
    close(file);
    void* library = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
    unlink(path.c_str());
    if (!library) refuse(INVALID_IMAGE, "%s", written ? dlerror() : "a module cannot be written out");
    return static_cast<const Entry*>(dlsym(library, "emulated_entry"));
}

void check_pointers(const Launch& launch) {
    for (size_t index = 0; index < launch.arguments.size(); index++)
        if (launch.entry->is_pointer[index] && launch.arguments[index])
            require_reachable(*launch.card, reinterpret_cast<void*>(launch.arguments[index]));
}

}  // namespace

EXPORT int cuModuleLoadData(Function** module, const Elf64_Ehdr* image) {
    return api([&] {
        forbid_while_capturing("cuModuleLoadData");
        Card& card = current_card();
        Elf64_Ehdr header;
        memcpy(&header, image, sizeof header);
        if (memcmp(header.e_ident, ELFMAG, SELFMAG) || header.e_machine != EM_X86_64)
            refuse(INVALID_IMAGE, "the module was not compiled by the emulator's NVRTC");
        // The linker puts the section headers last. The source follows them.
        std::string object(reinterpret_cast<const char*>(image),
                           header.e_shoff + header.e_shnum * header.e_shentsize);
        static auto& entries = *new std::map<std::string, const Entry*>;
        const Entry*& entry = entries[object];
        Function function = {entry ? entry : entry = load(object), &card};
        function.variables = std::make_shared<std::vector<char>>(entry->variables_end - entry->variables_begin);
        const char* source = reinterpret_cast<const char*>(image) + object.size();
        const char* broken = getenv("LAGUNA_EMULATOR_BREAK");
        function.broken = broken && strstr(source, broken);
        if (function.static_bytes() > DEFAULT_SHARED_BYTES)
            refuse(INVALID_IMAGE, "too much shared memory: %s declares %u bytes", entry->name,
                   function.static_bytes());
        function.most_dynamic_bytes = DEFAULT_SHARED_BYTES - function.static_bytes();
        *module = new Function(function);
    });
}

EXPORT int cuModuleUnload(Function* module) {
    return api([&] {
        forbid_while_capturing("cuModuleUnload");
        block_on_card(*module->card, "cuModuleUnload");
        delete module;
    });
}

EXPORT int cuModuleGetFunction(Function** function, Function* module, const char* name) {
    return api([&] {
        if (strcmp(name, module->entry->name)) throw NOT_FOUND;
        *function = module;
    });
}

EXPORT int cuFuncSetAttribute(Function* function, int attribute, int value) {
    return api([&] {
        constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
        if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES)
            refuse(INVALID_VALUE, "function attribute %d is not emulated", attribute);
        if (value + function->static_bytes() > MOST_SHARED_BYTES)
            refuse(INVALID_VALUE, "too much shared memory for sm_86: %s asks for %u bytes",
                   function->entry->name, value + function->static_bytes());
        function->most_dynamic_bytes = value;
    });
}

EXPORT int cuLaunchKernel(Function* launched, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                          Stream* stream, void** parameters, void**) {
    return api([&] {
        const Function& function = *launched;
        const Entry& entry = *function.entry;
        if (function.card != &current_card() || stream->card != function.card)
            refuse(INVALID_HANDLE, "%s, its stream and the context are not of one card", entry.name);
        size_t threads = size_t(block_x) * block_y * block_z;
        if (!threads || threads > 1024 || !grid_x || !grid_y || !grid_z || grid_x >> 31 ||
            grid_y > 65535 || grid_z > 65535)
            refuse(INVALID_VALUE, "%s has a grid of (%u, %u, %u) and %zu threads", entry.name, grid_x,
                   grid_y, grid_z, threads);
        if (shared_bytes > function.most_dynamic_bytes)
            refuse(INVALID_VALUE, "too much shared memory: %s takes %u bytes, and has opted into %u",
                   entry.name, shared_bytes, function.most_dynamic_bytes);
        std::vector<unsigned long long> arguments(entry.parameters);
        for (int index = 0; index < entry.parameters; index++)
            memcpy(&arguments[index], parameters[index], entry.parameter_bytes[index]);
        auto launch = std::make_shared<const Launch>(Launch{&entry, function.card, {grid_x, grid_y, grid_z},
                                                            {block_x, block_y, block_z}, shared_bytes,
                                                            std::move(arguments), function.variables});
        check_pointers(*launch);
        stream->submit_open(TAKES_TIME, {[launch, broken = function.broken](auto& task) {
            check_pointers(*launch);
            launch->card->count_kernel();
            return launch->card->failure || broken || start_grid(launch, task);
        }});
    });
}
