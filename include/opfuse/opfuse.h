/* The C API of opfuse, which is its stable ABI. opfuse.hpp wraps it for C++.
 *
 * A function that can fail returns null on success, and otherwise an error that the caller frees.
 * None aborts or throws. Results come back through the last argument, which a failure leaves
 * untouched. Each object is freed by its own function, which also takes null.
 *
 * Models never change, and threads may share models and engines. Other objects belong to one
 * thread at a time. */
#ifndef OPFUSE_OPFUSE_H_
#define OPFUSE_OPFUSE_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size) */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OPFUSE_API __attribute__((visibility("default")))

typedef struct opfuse_error opfuse_error;
typedef struct opfuse_options opfuse_options;
typedef struct opfuse_model opfuse_model;
typedef struct opfuse_engine opfuse_engine;
typedef struct opfuse_tensors opfuse_tensors;
typedef struct opfuse_report opfuse_report;

typedef enum opfuse_code {
  OPFUSE_OK = 0, /* The code of a null error. */
  OPFUSE_INVALID_INPUT = 1,
  OPFUSE_UNSUPPORTED = 2,
  OPFUSE_DEVICE_FAILURE = 3,
  OPFUSE_INTERNAL_FAILURE = 4,
  OPFUSE_INTERRUPTED = 5 /* See opfuse_set_interrupt_check. */
} opfuse_code;

/* The numbers are ONNX's. */
typedef enum opfuse_dtype {
  OPFUSE_F32 = 1,
  OPFUSE_U8 = 2,
  OPFUSE_I8 = 3,
  OPFUSE_U16 = 4,
  OPFUSE_I16 = 5,
  OPFUSE_I32 = 6,
  OPFUSE_I64 = 7,
  OPFUSE_BOOL = 9,
  OPFUSE_F16 = 10,
  OPFUSE_F64 = 11,
  OPFUSE_U32 = 12,
  OPFUSE_U64 = 13,
  OPFUSE_BF16 = 16
} opfuse_dtype;

typedef enum opfuse_memory { OPFUSE_HOST = 0, OPFUSE_DEVICE = 1 } opfuse_memory;

/* A dense row-major tensor. It owns nothing. Device memory that is not aligned to 16 bytes costs
 * a copy. */
typedef struct opfuse_tensor {
  const char* name; /* Null or empty to go by position. */
  void* data;
  const int64_t* shape;
  int32_t rank;
  int32_t dtype;  /* An opfuse_dtype. */
  int32_t memory; /* An opfuse_memory. */
} opfuse_tensor;

typedef enum opfuse_caller {
  OPFUSE_CALLER_LIBRARY = 0,
  OPFUSE_CALLER_COMMAND_LINE = 1,
  OPFUSE_CALLER_PYTHON = 2
} opfuse_caller;

OPFUSE_API const char* opfuse_version(void);

/* For front ends. From now on, all messages in the process spell options as that caller does. */
OPFUSE_API void opfuse_set_caller(opfuse_caller caller);
/* Long calls on this thread ask `should_stop`, on this thread and up to ten times a second. If it
 * returns nonzero they fail with OPFUSE_INTERRUPTED, and every object stays usable. It must not
 * call opfuse. Null removes it. */
OPFUSE_API void opfuse_set_interrupt_check(int (*should_stop)(void* argument), void* argument);

OPFUSE_API opfuse_code opfuse_error_code(const opfuse_error* error);
OPFUSE_API const char* opfuse_error_message(const opfuse_error* error);
OPFUSE_API void opfuse_error_free(opfuse_error* error);

/* A report is one JSON object, the same as the command line prints with --json. */
OPFUSE_API const char* opfuse_report_json(const opfuse_report* report);
OPFUSE_API void opfuse_report_free(opfuse_report* report);

/* Options have the names and values of the command line's flags:
 *   device     auto, cpu, cuda or cuda:N       dim     NAME=SIZE or NAME=LEAST:TYPICAL:MOST
 *   precision  fp32, tf32, fp16 or bf16        shape   INPUT=SIZE,SIZE,...
 *   products   auto, library or generated      target  h100, a100, ...
 *   seed       a whole number                  opset   the one that an optimized file gets
 *   rules      rewrite rules as ONNX text, where the command line takes their file
 *   fetch      an inner tensor, which follows the model's own outputs; * stands for any text
 *   protect    a file, or a folder of inputs, that the caller has read and no output may replace
 *   state      INPUT=OUTPUT, or true for past_key_values.* and present.*
 *   max-workspace-mb   the most that a context takes for intermediate values
 *
 * These are true or false: exact-shapes, strict, fuse, tune, mma-sync, source, assemble, async,
 * progress, functions, and its opposite, inline. Wherever options are taken, null means the
 * defaults. */
OPFUSE_API opfuse_error* opfuse_options_create(opfuse_options** options);
OPFUSE_API opfuse_error* opfuse_options_set(opfuse_options* options, const char* name,
                                            const char* value);
/* A source of GPU memory for weights and for all that runs need. Any thread may call it, with the
 * engine's GPU current for `allocate`, until the engine, its contexts and the graphs that captured
 * them have gone. It must not call opfuse. */
typedef struct opfuse_allocator {
  /* Aligned to 256 bytes, for use in the order of `stream`. Null if there is no room. */
  void* (*allocate)(void* argument, size_t bytes, void* stream);
  /* No work uses the memory any more. */
  void (*free)(void* argument, void* memory);
  void* argument;
} opfuse_allocator;
OPFUSE_API opfuse_error* opfuse_options_set_allocator(opfuse_options* options,
                                                      const opfuse_allocator* allocator);
OPFUSE_API void opfuse_options_free(opfuse_options* options);

/* These take an ONNX model or a plan file. A plan file holds executable code, so load only those
 * that you trust. Once it is loaded, nothing that happens to its files affects a model or its
 * engines. */
OPFUSE_API opfuse_error* opfuse_model_load(const char* path, opfuse_model** model);
OPFUSE_API opfuse_error* opfuse_model_load_bytes(const void* bytes, size_t size,
                                                 opfuse_model** model);
/* A copy of the model in which custom operators have bodies. `text` holds ONNX functions, in
 * ONNX's text format. */
OPFUSE_API opfuse_error* opfuse_model_define(const opfuse_model* model, const char* text,
                                             opfuse_model** defined);
/* Names, types and shapes, with no data. A free size is -1, and so is a rank that is not known. */
OPFUSE_API opfuse_error* opfuse_model_inputs(const opfuse_model* model, opfuse_tensors** inputs);
OPFUSE_API opfuse_error* opfuse_model_outputs(const opfuse_model* model, opfuse_tensors** outputs);
/* The same as `inputs` and `outputs` of a report, in which each free size has its name. */
OPFUSE_API opfuse_error* opfuse_model_describe(const opfuse_model* model, opfuse_report** report);
OPFUSE_API void opfuse_model_free(opfuse_model* model);

/* Ports, opsets, operators, weights, the work of a run, and what will not run. Needs no GPU. */
OPFUSE_API opfuse_error* opfuse_inspect(const opfuse_model* model, const opfuse_options* options,
                                        opfuse_report** report);
/* The same, but it does not read an ONNX file's weights, so it is as quick for any size. */
OPFUSE_API opfuse_error* opfuse_inspect_file(const char* path, const opfuse_options* options,
                                             opfuse_report** report);

/* Writes a standard ONNX file. A failure leaves an existing file at `path` whole. */
OPFUSE_API opfuse_error* opfuse_optimize(const opfuse_model* model, const opfuse_options* options,
                                         const char* path, opfuse_report** report);
/* The kernels, and why the rest did not fuse. Needs no GPU. Inputs are optional, in host memory. */
OPFUSE_API opfuse_error* opfuse_explain(const opfuse_model* model, const opfuse_options* options,
                                        const opfuse_tensor* inputs, size_t input_count,
                                        opfuse_report** report);
/* Unfused against fused. Inputs not given are random. A mismatch is in the report, not an error. */
OPFUSE_API opfuse_error* opfuse_compare(const opfuse_model* model, const opfuse_options* options,
                                        const opfuse_tensor* inputs, size_t input_count,
                                        opfuse_report** report);
/* Each kernel's measured time, against its roofline time. Inputs not given are random. */
OPFUSE_API opfuse_error* opfuse_profile(const opfuse_model* model, const opfuse_options* options,
                                        const opfuse_tensor* inputs, size_t input_count,
                                        opfuse_report** report);
/* Latency, throughput, device memory and start-up time. Inputs not given are random. */
OPFUSE_API opfuse_error* opfuse_bench(const opfuse_model* model, const opfuse_options* options,
                                      const opfuse_tensor* inputs, size_t input_count,
                                      opfuse_report** report);
OPFUSE_API opfuse_error* opfuse_devices(opfuse_report** report);
/* Fails if the options ask for a GPU that cannot be used. If their device is auto and no GPU can be
 * used, models run on the slow reference CPU, and `warning` says so and why. Otherwise it is null.
 * Free it like an error. */
OPFUSE_API opfuse_error* opfuse_check_device(const opfuse_options* options, opfuse_error** warning);

/* Compiles and tunes for the shapes that the model, the options and the optional example inputs
 * fix, and for the options' ranges. Other shapes are compiled, but not tuned, when they first run.
 * Examples for all inputs are tuned on, once the GPU is idle, so they should hold typical values.
 * The engine may outlive the model and the options.
 *
 * A plan file brings its own options and examples, and with those nothing is compiled or tuned.
 * `options` come after its own, and `examples` count only if `options` give sizes. */
OPFUSE_API opfuse_error* opfuse_compile(const opfuse_model* model, const opfuse_options* options,
                                        const opfuse_tensor* examples, size_t example_count,
                                        opfuse_engine** engine);
/* Compiles and tunes likewise, and writes a plan file. Every size must be fixed, and the examples
 * are in host memory. With the option `target` it needs no GPU, and the plan is untuned. A failure
 * leaves an existing file at `path` whole. */
OPFUSE_API opfuse_error* opfuse_write_plan(const opfuse_model* model, const opfuse_options* options,
                                           const opfuse_tensor* examples, size_t example_count,
                                           const char* path, opfuse_report** report);
/* An engine's runs take turns. This makes another engine, whose runs overlap with them: it shares
 * the weights, kernels and tuning, and has its own memory for intermediate values. Give each thread
 * one, and a stream. They may be freed in any order. */
OPFUSE_API opfuse_error* opfuse_engine_new_context(const opfuse_engine* engine,
                                                   opfuse_engine** context);
/* For an engine from a plan file, the report says whether that had to be rebuilt, and why. */
OPFUSE_API opfuse_error* opfuse_engine_describe(const opfuse_engine* engine,
                                                opfuse_report** report);

/* In the next five, `stream` is a cudaStream_t, or null for the default stream. Device inputs are
 * read in its order. If the stream is being captured, a run on GPU buffers joins the caller's
 * graph, which then keeps all that it needs of the engine. */

/* The outputs' types and shapes for these inputs, with no data. */
OPFUSE_API opfuse_error* opfuse_engine_output_shapes(opfuse_engine* engine,
                                                     const opfuse_tensor* inputs,
                                                     size_t input_count, void* stream,
                                                     opfuse_tensors** outputs);
/* Runs, waits, and returns the outputs in host memory. */
OPFUSE_API opfuse_error* opfuse_engine_run(opfuse_engine* engine, const opfuse_tensor* inputs,
                                           size_t input_count, void* stream,
                                           opfuse_tensors** outputs);
/* Runs, waits, and returns the outputs in new GPU memory. Freeing that waits for the GPU. */
OPFUSE_API opfuse_error* opfuse_engine_run_to_device(opfuse_engine* engine,
                                                     const opfuse_tensor* inputs,
                                                     size_t input_count, void* stream,
                                                     opfuse_tensors** outputs);
/* Runs into the caller's buffers. If all buffers are on the GPU it returns once the work is
 * enqueued, unless the model waits for a size or reads at indices that must be checked. With the
 * buffers that these shapes had last time, it allocates nothing. */
OPFUSE_API opfuse_error* opfuse_engine_run_into(opfuse_engine* engine, const opfuse_tensor* inputs,
                                                size_t input_count, const opfuse_tensor* outputs,
                                                size_t output_count, void* stream);
/* The same, for a caller that allocates outputs once their shapes are known. `place` gets each
 * output's name, type and shape, sets its `data` and `memory`, and returns 0, or else nonzero to
 * fail the run. It must not call the engine. */
typedef int (*opfuse_place_output)(void* argument, size_t position, opfuse_tensor* output);
OPFUSE_API opfuse_error* opfuse_engine_run_placing(opfuse_engine* engine,
                                                   const opfuse_tensor* inputs, size_t input_count,
                                                   opfuse_place_output place, void* argument,
                                                   void* stream);
/* Waits for the engine's runs on all streams, and for replays of graphs that captured one. It fails
 * if one of them met an index out of range, and did not wait to report that. */
OPFUSE_API opfuse_error* opfuse_engine_wait(opfuse_engine* engine);
/* With the option `state`, each context keeps those outputs on its device, and they are the inputs
 * of its next run. A run may leave both out, and returns no such output. This forgets them: the
 * next run starts from zeros, which are empty along each size that no other input has. */
OPFUSE_API opfuse_error* opfuse_engine_reset_state(opfuse_engine* engine);
/* Waits for the engine's runs, and frees its GPU memory, but for its state and its kernels' code.
 * The weights go once no other context has a plan loaded. The next run loads all again. */
OPFUSE_API opfuse_error* opfuse_engine_release_memory(opfuse_engine* engine);
OPFUSE_API void opfuse_engine_free(opfuse_engine* engine);

/* A list of named tensors that owns their memory. One in GPU memory can only be listed and freed.
 */
OPFUSE_API opfuse_error* opfuse_tensors_create(opfuse_tensors** tensors);
OPFUSE_API size_t opfuse_tensors_count(const opfuse_tensors* tensors);
/* Valid until the list changes. */
OPFUSE_API const opfuse_tensor* opfuse_tensors_data(const opfuse_tensors* tensors);
/* Adds a .npy, .npz or .pb file as `name`, in place of any tensor of that name. */
OPFUSE_API opfuse_error* opfuse_tensors_read_file(opfuse_tensors* tensors, const char* name,
                                                  const char* path);
/* The same, but `value` may also be true, false or a number, for an input of one element. */
OPFUSE_API opfuse_error* opfuse_tensors_read_input(opfuse_tensors* tensors,
                                                   const opfuse_model* model, const char* name,
                                                   const char* value);
/* Adds the arrays of an .npz file, or a folder's NAME.npy and input_N.pb files. They are matched to
 * the model's inputs by name, else by position. */
OPFUSE_API opfuse_error* opfuse_tensors_read_folder(opfuse_tensors* tensors,
                                                    const opfuse_model* model, const char* folder);
/* Adds seeded random values for the model's inputs that are missing and have no default. */
OPFUSE_API opfuse_error* opfuse_tensors_fill_random(opfuse_tensors* tensors,
                                                    const opfuse_model* model,
                                                    const opfuse_options* options);
/* Writes output_N.pb or output_N.npy; `format` is "pb" or "npy". */
OPFUSE_API opfuse_error* opfuse_tensors_write_folder(const opfuse_tensors* tensors,
                                                     const char* folder, const char* format);
/* The same, but it refuses to replace a file of the model, or one that the options protect. */
OPFUSE_API opfuse_error* opfuse_tensors_write_outputs(const opfuse_tensors* tensors,
                                                      const opfuse_model* model,
                                                      const opfuse_options* options,
                                                      const char* folder, const char* format);
OPFUSE_API opfuse_error* opfuse_tensors_describe(const opfuse_tensors* tensors,
                                                 opfuse_report** report);
OPFUSE_API void opfuse_tensors_free(opfuse_tensors* tensors);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif /* OPFUSE_OPFUSE_H_ */
