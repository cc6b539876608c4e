// What "table.h" is written in.
#pragma once

#include <stdbool.h>

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef float f32;

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

// Starts the definition of one of the table's kernels. The build sets LEVEL.
#define KERNEL(name) KERNEL_AT(name, LEVEL)
#define KERNEL_AT(name, level) KERNEL_NAMED(name, level)
#define KERNEL_NAMED(name, level) EXPORT i64 bnb_##name##_##level(PARAMETERS_##name)
