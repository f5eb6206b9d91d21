# find_package(gpulane) gives these targets. The last two are built with your Fortran compiler, so enable that first.
#
#   gpulane::gpulane      the shared library
#   gpulane::static       the static one
#   gpulane::fortran      the module gpulane
#   gpulane::fortran_mpi  the module gpulane_mpi too, after find_package(MPI)

get_filename_component(_gpulane_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)

if(NOT TARGET gpulane::gpulane)
  add_library(gpulane::gpulane SHARED IMPORTED)
  set_target_properties(gpulane::gpulane PROPERTIES
    IMPORTED_LOCATION "${_gpulane_prefix}/lib/libgpulane.so.1"
    IMPORTED_SONAME libgpulane.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_gpulane_prefix}/include")

  add_library(gpulane::static STATIC IMPORTED)
  set_target_properties(gpulane::static PROPERTIES
    IMPORTED_LOCATION "${_gpulane_prefix}/lib/libgpulane.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_gpulane_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;rt;m")
endif()

function(_gpulane_add_module name source)
  if(NOT TARGET gpulane_${name})
    set(modules "${CMAKE_BINARY_DIR}/gpulane-modules")
    file(MAKE_DIRECTORY "${modules}")
    add_library(gpulane_${name} STATIC EXCLUDE_FROM_ALL "${_gpulane_prefix}/include/${source}")
    set_target_properties(gpulane_${name} PROPERTIES Fortran_MODULE_DIRECTORY "${modules}" POSITION_INDEPENDENT_CODE ON)
    target_include_directories(gpulane_${name} PUBLIC "${modules}")
    target_link_libraries(gpulane_${name} PUBLIC ${ARGN})
  endif()
  # Unlike an alias, it can be named in the exports of a library that links it.
  if(NOT TARGET gpulane::${name})
    add_library(gpulane::${name} INTERFACE IMPORTED)
    set_target_properties(gpulane::${name} PROPERTIES INTERFACE_LINK_LIBRARIES gpulane_${name})
  endif()
endfunction()

if(CMAKE_Fortran_COMPILER_LOADED)
  _gpulane_add_module(fortran gpulane.f90 gpulane::gpulane)
  if(TARGET MPI::MPI_Fortran)
    _gpulane_add_module(fortran_mpi gpulane_mpi.f90 gpulane::fortran MPI::MPI_Fortran)
  endif()
endif()

unset(_gpulane_prefix)
