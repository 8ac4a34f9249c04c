// A libvulkan.so.1 that passes every call on to the real one, at LOADER, and misbehaves while a file
// of one of these names is in the folder STAND_IN_FAULTS:
//
//   discrete      every device says that it is a discrete GPU
//   lose          submissions and waits report a lost device
//   lose-in-wait  the next wait does; the file is then removed
//   kill          a submission with a dispatch ends the process
//   drop-pass     the next command buffer with a dispatch is reported as done without being run, as
//                 Metal does with one that fails; the file is then removed
//   drop-copies   the same for the next one with a copy
//
// It declares the little that it needs of Vulkan itself, so that no headers have to be installed.

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

using Handle = void*;
using Result = int32_t;
constexpr Result DEVICE_LOST = -4;
constexpr uint32_t DISCRETE_GPU = 2;

struct Properties {
    uint32_t api_version, driver_version, vendor, device, type;
};
struct Properties2 {
    uint32_t structure;
    void* next;
    Properties properties;
};
struct SubmitInfo {
    uint32_t structure;
    const void* next;
    uint32_t wait_count;
    const void *waits, *wait_stages;
    uint32_t buffer_count;
    const Handle* buffers;
    uint32_t signal_count;
    const void* signals;
};

std::string path_of(const char* fault) { return std::string(getenv("STAND_IN_FAULTS")) + "/" + fault; }
bool is_on(const char* fault) { return access(path_of(fault).c_str(), F_OK) == 0; }
bool take(const char* fault) { return unlink(path_of(fault).c_str()) == 0; }

// The driver's own function, for each of ours.
template <auto OURS> decltype(OURS) real;

struct Contents {
    bool dispatches, copies;
};
std::mutex recording;
std::map<Handle, Contents> recorded;

template <class Use> auto with_contents(Handle commands, Use use) {
    const std::lock_guard guard(recording);
    return use(recorded[commands]);
}

void get_properties(Handle device, Properties* out) {
    real<get_properties>(device, out);
    if (is_on("discrete")) out->type = DISCRETE_GPU;
}

void get_properties2(Handle device, Properties2* out) {
    real<get_properties2>(device, out);
    if (is_on("discrete")) out->properties.type = DISCRETE_GPU;
}

Result begin_commands(Handle commands, const void* info) {
    with_contents(commands, [](Contents& it) { it = {}; });
    return real<begin_commands>(commands, info);
}

void dispatch(Handle commands, uint32_t x, uint32_t y, uint32_t z) {
    with_contents(commands, [](Contents& it) { it.dispatches = true; });
    real<dispatch>(commands, x, y, z);
}

void copy_buffer(Handle commands, Handle from, Handle to, uint32_t count, const void* regions) {
    with_contents(commands, [](Contents& it) { it.copies = true; });
    real<copy_buffer>(commands, from, to, count, regions);
}

Result submit(Handle queue, uint32_t count, const SubmitInfo* given, Handle fence) {
    if (is_on("lose")) return DEVICE_LOST;
    std::vector<SubmitInfo> infos(given, given + count);
    std::vector<std::vector<Handle>> kept(count);
    for (uint32_t index = 0; index < count; index++) {
        for (uint32_t at = 0; at < given[index].buffer_count; at++) {
            const Handle commands = given[index].buffers[at];
            const Contents contents = with_contents(commands, [](Contents& it) { return it; });
            if (contents.dispatches && is_on("kill")) raise(SIGKILL);
            const bool is_dropped = (contents.dispatches && take("drop-pass")) || (contents.copies && take("drop-copies"));
            if (!is_dropped) kept[index].push_back(commands);
        }
        infos[index].buffer_count = kept[index].size();
        infos[index].buffers = kept[index].data();
    }
    return real<submit>(queue, count, infos.data(), fence);
}

Result wait_semaphores(Handle device, const void* info, uint64_t timeout) {
    const Result result = real<wait_semaphores>(device, info, timeout);
    return is_on("lose") || take("lose-in-wait") ? DEVICE_LOST : result;
}

void* device_function(Handle device, const char* name);

template <auto OURS> void replace(void*& function, const char* name, const char* wanted) {
    if (strcmp(name, wanted) != 0) return;
    real<OURS> = reinterpret_cast<decltype(OURS)>(function);
    function = reinterpret_cast<void*>(OURS);
}

void* intercept(void* function, const char* name) {
    if (!function) return nullptr;
    replace<device_function>(function, name, "vkGetDeviceProcAddr");
    replace<get_properties>(function, name, "vkGetPhysicalDeviceProperties");
    replace<get_properties2>(function, name, "vkGetPhysicalDeviceProperties2");
    replace<get_properties2>(function, name, "vkGetPhysicalDeviceProperties2KHR");
    replace<begin_commands>(function, name, "vkBeginCommandBuffer");
    replace<dispatch>(function, name, "vkCmdDispatch");
    replace<copy_buffer>(function, name, "vkCmdCopyBuffer");
    replace<submit>(function, name, "vkQueueSubmit");
    replace<wait_semaphores>(function, name, "vkWaitSemaphores");
    return function;
}

void* device_function(Handle device, const char* name) { return intercept(real<device_function>(device, name), name); }

}  // namespace

extern "C" void* vkGetInstanceProcAddr(Handle instance, const char* name) {
    using Lookup = void* (*)(Handle, const char*);
    static const auto lookup = reinterpret_cast<Lookup>(dlsym(dlopen(LOADER, RTLD_NOW | RTLD_DEEPBIND), "vkGetInstanceProcAddr"));
    return intercept(lookup(instance, name), name);
}
