cmake_minimum_required(VERSION 3.16)
project(ship_plan LANGUAGES C)

find_package(opfuse 0.1 REQUIRED)

add_executable(ship_plan ship_plan.c)
target_link_libraries(ship_plan PRIVATE opfuse::opfuse)
