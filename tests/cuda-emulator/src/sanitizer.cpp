// Kernels are compiled with -fsanitize=alignment,bounds, which calls these in place of libubsan's.

#include "runtime.h"

struct SourceLocation {
    const char* file;
    unsigned line, column;
};

struct TypeMismatch {
    SourceLocation location;
    const void* type;
    unsigned char log_alignment;
};

#pragma GCC visibility push(default)

extern "C" void __ubsan_handle_type_mismatch_v1_abort(TypeMismatch* access, void*) {
    emulated::fault("a misaligned %u-byte access at %s:%u", 1u << access->log_alignment,
                    access->location.file, access->location.line);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(SourceLocation* location, void*) {
    emulated::fault("an index out of bounds at %s:%u", location->file, location->line);
}

#pragma GCC visibility pop
