cmake_minimum_required(VERSION 3.16)
project(run_model LANGUAGES CXX)

find_package(opfuse 0.1 REQUIRED)

add_executable(run_model run_model.cc)
target_compile_features(run_model PRIVATE cxx_std_17)
target_link_libraries(run_model PRIVATE opfuse::opfuse)
