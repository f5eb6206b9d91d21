# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
#
# It builds the examples whose compilers and MPI it finds.
cmake_minimum_required(VERSION 3.18)
project(gpulane_examples C)

include(CheckLanguage)
foreach(language CUDA Fortran)
  check_language(${language})
  if(CMAKE_${language}_COMPILER)
    enable_language(${language})
  endif()
endforeach()
find_package(MPI)
find_package(gpulane 0.1 REQUIRED)

add_executable(hello hello.c)
target_link_libraries(hello gpulane::gpulane)

add_executable(hello_static hello.c)
target_link_libraries(hello_static gpulane::static)

if(TARGET MPI::MPI_C)
  add_executable(mpi_halo mpi_halo.c)
  target_link_libraries(mpi_halo gpulane::gpulane MPI::MPI_C)
endif()

if(TARGET gpulane::fortran_mpi)
  add_executable(mpi_halo_fortran mpi_halo.f90)
  target_link_libraries(mpi_halo_fortran gpulane::fortran_mpi)
endif()

if(CMAKE_CUDA_COMPILER)
  add_executable(jacobi jacobi.cu)
  set_target_properties(jacobi PROPERTIES CUDA_STANDARD 17)
  target_link_libraries(jacobi gpulane::gpulane)
endif()
