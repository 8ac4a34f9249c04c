// A Windows program that compiles HLSL files with compiler.dll, which is DXC or FXC, as wgpu would.
// It prints "ok" for each that is accepted.
#define COBJMACROS
#include <d3dcompiler.h>
#include <stdio.h>

// What is needed of DXC's interfaces. Each table starts with the three methods of IUnknown.
typedef struct { const void* bytes; SIZE_T size; UINT encoding; } DxcBuffer;
typedef struct DxcResult {
    struct {
        void* unknown[3];
        HRESULT (*get_status)(struct DxcResult*, HRESULT*);
        void* get_result;
        HRESULT (*get_errors)(struct DxcResult*, ID3DBlob**);
    }* methods;
} DxcResult;
typedef struct Dxc {
    struct {
        void* unknown[3];
        HRESULT (*compile)(struct Dxc*, const DxcBuffer*, LPCWSTR*, UINT32, void*, REFIID, DxcResult**);
    }* methods;
} Dxc;
typedef HRESULT (*CreateDxc)(REFCLSID, REFIID, Dxc**);

static const GUID DXC = {0x73e22d93, 0xe6ce, 0x47f3, {0xb5, 0xbf, 0xf0, 0x66, 0x4f, 0x39, 0xc1, 0xb0}};
static const GUID COMPILER_3 = {0x228b4687, 0x5a6a, 0x4730, {0x90, 0x0c, 0x97, 0x02, 0xb2, 0x20, 0x3f, 0x54}};
static const GUID OPERATION_RESULT = {0xcedb484a, 0xd4e9, 0x445a, {0xb9, 0x91, 0xca, 0x21, 0xca, 0x15, 0x7d, 0xc2}};

static HRESULT compile(HMODULE library, const char* text, size_t size, ID3DBlob** errors) {
    CreateDxc create = (CreateDxc)(void*)GetProcAddress(library, "DxcCreateInstance");
    if (!create) {
        pD3DCompile fxc = (pD3DCompile)(void*)GetProcAddress(library, "D3DCompile");
        ID3DBlob* code;
        return fxc(text, size, NULL, NULL, NULL, "main", "cs_5_1", D3DCOMPILE_ENABLE_STRICTNESS, 0, &code, errors);
    }
    // Optimising takes several times as long.
    LPCWSTR flags[] = {L"-E", L"main", L"-T", L"cs_6_0", L"-HV", L"2018", L"-no-warnings", L"-Ges", L"-Od"};
    Dxc* dxc;
    DxcResult* result;
    HRESULT status = create(&DXC, &COMPILER_3, &dxc);
    if (FAILED(status)) return status;
    status = dxc->methods->compile(dxc, &(DxcBuffer){text, size, CP_UTF8}, flags, ARRAYSIZE(flags), NULL, &OPERATION_RESULT, &result);
    if (FAILED(status)) return status;
    result->methods->get_status(result, &status);
    result->methods->get_errors(result, errors);
    return status;
}

int main(int count, char** paths) {
    static char text[1 << 24];
    HMODULE library = LoadLibraryA("compiler.dll");
    if (!library) return fprintf(stderr, "compiler.dll does not load: error %lu\n", GetLastError()), 1;
    for (int path = 1; path < count; path++) {
        FILE* file = fopen(paths[path], "rb");
        size_t size = fread(text, 1, sizeof text, file);
        fclose(file);
        ID3DBlob* errors = NULL;
        HRESULT status = compile(library, text, size, &errors);
        if (SUCCEEDED(status)) {
            puts("ok");
        } else {
            printf("%s: %lx\n", paths[path], status);
            if (errors) printf("%.*s\n", (int)ID3D10Blob_GetBufferSize(errors), (char*)ID3D10Blob_GetBufferPointer(errors));
        }
        // If the compiler crashes, that shows on which file.
        fflush(stdout);
    }
}
