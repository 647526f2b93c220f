cmake_minimum_required(VERSION 3.24)
project(separate LANGUAGES CXX CUDA)
add_executable(separate main.cu library.cu unused.cu)
set_target_properties(separate PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
