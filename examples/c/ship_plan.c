/* Compiles a model into a plan file, as a build machine would. Then loads that and runs it on
 * random inputs, as a server would. Usage: ship_plan MODEL.onnx OUT.plan */
#include <opfuse/opfuse.h>
#include <stdio.h>
#include <stdlib.h>

static void check(opfuse_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", opfuse_error_message(error));
  opfuse_error_free(error);
  exit(EXIT_FAILURE);
}

static void print_and_free(opfuse_report* report) {
  puts(opfuse_report_json(report));
  opfuse_report_free(report);
}

static void write_plan(const char* model_path, const char* plan_path) {
  opfuse_model* model;
  opfuse_options* options;
  opfuse_report* report;
  check(opfuse_model_load(model_path, &model));
  check(opfuse_options_create(&options));
  check(opfuse_options_set(options, "precision", "tf32"));
  check(opfuse_write_plan(model, options, NULL, 0, plan_path, &report));
  print_and_free(report);
  opfuse_options_free(options);
  opfuse_model_free(model);
}

static void run_plan(const char* plan_path) {
  opfuse_model* plan;
  opfuse_engine* engine;
  opfuse_tensors *inputs, *outputs;
  opfuse_report* report;
  check(opfuse_model_load(plan_path, &plan));
  check(opfuse_compile(plan, NULL, NULL, 0, &engine));
  check(opfuse_engine_describe(engine, &report)); /* It says if the file was rebuilt. */
  print_and_free(report);

  /* Your own data goes in as an array of opfuse_tensor. */
  check(opfuse_tensors_create(&inputs));
  check(opfuse_tensors_fill_random(inputs, plan, NULL));
  check(opfuse_engine_run(engine, opfuse_tensors_data(inputs), opfuse_tensors_count(inputs), NULL,
                          &outputs));
  check(opfuse_tensors_describe(outputs, &report));
  print_and_free(report);
  opfuse_tensors_free(outputs);
  opfuse_tensors_free(inputs);
  opfuse_engine_free(engine);
  opfuse_model_free(plan);
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: ship_plan MODEL.onnx OUT.plan\n", stderr);
    return EXIT_FAILURE;
  }
  write_plan(argv[1], argv[2]);
  run_plan(argv[2]);
  return EXIT_SUCCESS;
}
