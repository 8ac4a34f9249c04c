// Compiles SPIR-V files with Vulkan's first device, and prints "ok" for each that neither spills nor
// uses scratch memory. A file's name ends with "@" and the binding of its uniform buffer.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define TRY(call)                                   \
    if ((call) != VK_SUCCESS) {                     \
        fprintf(stderr, "%s has failed\n", #call); \
        exit(1);                                    \
    }

enum { BINDINGS = 32, MOST_STATISTICS = 64, MOST_WORDS = 1 << 22 };

static VkDevice open_device(void) {
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo instance_info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    VkInstance instance;
    TRY(vkCreateInstance(&instance_info, NULL, &instance));
    VkPhysicalDevice physical;
    uint32_t count = 1;
    TRY(vkEnumeratePhysicalDevices(instance, &count, &physical));

    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR features = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR, .pipelineExecutableInfo = VK_TRUE};
    const char* extension = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
    VkDeviceCreateInfo device_info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &features, .enabledExtensionCount = 1,
                                      .ppEnabledExtensionNames = &extension};
    VkDevice device;
    TRY(vkCreateDevice(physical, &device_info, NULL, &device));
    return device;
}

static VkPipeline compile(VkDevice device, const char* path) {
    static uint32_t words[MOST_WORDS];
    FILE* file = fopen(path, "rb");
    VkShaderModuleCreateInfo code = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                     .codeSize = fread(words, 1, sizeof words, file), .pCode = words};
    fclose(file);

    VkDescriptorSetLayoutBinding bindings[BINDINGS];
    for (int at = 0; at < BINDINGS; at++) {
        int is_uniform = at == atoi(strrchr(path, '@') + 1);
        VkDescriptorType type = is_uniform ? VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER : VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
        bindings[at] = (VkDescriptorSetLayoutBinding){at, type, 1, VK_SHADER_STAGE_COMPUTE_BIT};
    }
    VkDescriptorSetLayoutCreateInfo set_info = {VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                                .bindingCount = BINDINGS, .pBindings = bindings};
    VkDescriptorSetLayout set;
    TRY(vkCreateDescriptorSetLayout(device, &set_info, NULL, &set));
    VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .setLayoutCount = 1,
                                         .pSetLayouts = &set};
    VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = "main"}};
    TRY(vkCreatePipelineLayout(device, &layout, NULL, &info.layout));
    TRY(vkCreateShaderModule(device, &code, NULL, &info.stage.module));
    VkPipeline pipeline;
    TRY(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline));
    return pipeline;
}

int main(int count, char** paths) {
    VkDevice device = open_device();
    PFN_vkGetPipelineExecutableStatisticsKHR get_statistics =
        (PFN_vkGetPipelineExecutableStatisticsKHR)vkGetDeviceProcAddr(device, "vkGetPipelineExecutableStatisticsKHR");
    for (int path = 1; path < count; path++) {
        VkPipelineExecutableInfoKHR executable = {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR,
                                                  .pipeline = compile(device, paths[path])};
        VkPipelineExecutableStatisticKHR statistics[MOST_STATISTICS];
        uint32_t found = MOST_STATISTICS, faults = 0;
        for (uint32_t at = 0; at < found; at++) {
            statistics[at] = (VkPipelineExecutableStatisticKHR){VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR};
        }
        TRY(get_statistics(device, &executable, &found, statistics));
        for (uint32_t at = 0; at < found; at++) {
            const char* name = statistics[at].name;
            if ((strstr(name, "Spilled") || strstr(name, "Scratch")) && statistics[at].value.u64) {
                printf("%s: %s: %llu\n", paths[path], name, (unsigned long long)statistics[at].value.u64);
                faults++;
            }
        }
        if (!faults) puts("ok");
    }
}
