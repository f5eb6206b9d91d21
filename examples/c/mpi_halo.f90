! mpi_halo.c in Fortran: a stencil on a torus whose halos go from GPU to GPU in place, checked by a serial run.
!
!   include=$(pkg-config --variable=includedir gpulane)
!   mpifort $include/gpulane.f90 $include/gpulane_mpi.f90 mpi_halo.f90 $(pkg-config --libs gpulane)
program mpi_halo
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit
  use gpulane
  use gpulane_mpi
  use mpi_f08
  implicit none

  ! A rank has `width` values of the first index, with a halo at each side. So a halo is strided.
  integer, parameter :: width = 6, height = 512, steps = 10
  integer(c_int64_t), parameter :: leftward = 0, rightward = 1, copying = 2
  integer(c_size_t), parameter :: cell = c_sizeof(0_c_int), pitch = cell * (width + 2), bytes = pitch * height
  integer(c_size_t), parameter :: reach = bytes - pitch + cell

  type(gpulane_team_t) :: team
  type(gpulane_team_info_t) :: we
  type(gpulane_context_t) :: context
  type(gpulane_worker_t) :: worker
  type(gpulane_endpoint_t) :: left, right, self
  type(gpulane_options_t) :: face
  type(gpulane_request_t) :: swap(4)
  type(gpulane_path_t) :: path
  type(c_ptr) :: memory
  ! It is on the GPU, so only its addresses are used.
  integer(c_int), pointer :: grid(:, :)
  integer(c_int), allocatable, target :: cells(:, :)
  integer(c_int), target :: matching
  integer :: nth

  call MPI_Init()
  ! A handle that has not been set is NULL.
  call check(gpulane_team_from_mpi(gpulane_context_t(), MPI_COMM_WORLD, team))
  call check(gpulane_team_query(team, we))
  call check(gpulane_team_context(team, context))
  call check(gpulane_team_worker(team, worker))
  call check(gpulane_team_peer(team, modulo(we%rank - 1, we%size), left))
  call check(gpulane_team_peer(team, modulo(we%rank + 1, we%size), right))
  call check(gpulane_team_peer(team, we%rank, self))

  call check(gpulane_layout_strided(0_c_size_t, cell, int(height, c_size_t), pitch, 1_c_size_t, 0_c_size_t, face%layout))
  call check(gpulane_alloc(context, merge(GPULANE_MEMORY_HOST_SHARED, GPULANE_MEMORY_CUDA, we%cuda_ordinal == GPULANE_NO_GPU), &
                           bytes, memory))
  call c_f_pointer(memory, grid, [width + 2, height])

  cells = first_cells(we%rank * width, width + 2)
  do nth = 1, steps
    call copy(memory, c_loc(cells))
    call check(gpulane_recv(worker, left, rightward, c_loc(grid(1, 1)), reach, GPULANE_NO_STREAM, face, swap(1)))
    call check(gpulane_recv(worker, right, leftward, c_loc(grid(width + 2, 1)), reach, GPULANE_NO_STREAM, face, swap(2)))
    call check(gpulane_send(left, leftward, c_loc(grid(2, 1)), reach, GPULANE_NO_STREAM, face, swap(3)))
    call check(gpulane_send(right, rightward, c_loc(grid(width + 1, 1)), reach, GPULANE_NO_STREAM, face, swap(4)))
    call check(gpulane_wait_all(swap, size(swap, kind=c_size_t), GPULANE_FOREVER))
    call copy(c_loc(cells), memory)
    call step(cells)
  end do

  call check(gpulane_endpoint_query(right, path))
  print '(a, i0, a, i0, 2a)', 'rank ', we%rank, ' has GPU ', we%cuda_ordinal, ', and reaches its right by ', &
    gpulane_string(path%lane)
  matching = merge(1, 0, matches_a_serial_run())
  call check(gpulane_all_reduce(team, c_loc(matching), c_loc(matching), 1_c_size_t, GPULANE_INT32, GPULANE_SUM, &
      GPULANE_NO_STREAM))
  if (we%rank == 0) print '(i0, a, i0, a, i0, a)', matching, ' of ', we%size, ' ranks match the serial run after ', steps, ' steps'

  call check(gpulane_free(memory))
  call check(gpulane_layout_destroy(face%layout))
  call check(gpulane_endpoint_destroy(left))
  call check(gpulane_endpoint_destroy(right))
  call check(gpulane_endpoint_destroy(self))
  call check(gpulane_worker_destroy(worker))
  call check(gpulane_context_destroy(context))
  call check(gpulane_team_destroy(team))
  call MPI_Finalize()
  if (matching /= we%size) error stop

contains

  subroutine check(status)
    integer(c_int), intent(in) :: status
    if (status == GPULANE_OK) return
    write (error_unit, '(2a)') 'gpulane: ', gpulane_error_message()
    call MPI_Abort(MPI_COMM_WORLD, 1)
  end subroutine

  ! In place of cudaMemcpy, a message to ourselves.
  subroutine copy(to, from)
    type(c_ptr), intent(in) :: to, from
    type(gpulane_request_t) :: sent
    call check(gpulane_send(self, copying, from, bytes, GPULANE_NO_STREAM, request=sent))
    call check(gpulane_recv(worker, gpulane_endpoint_t(), copying, to, bytes, GPULANE_NO_STREAM))
    call check(gpulane_wait(sent, GPULANE_FOREVER))
  end subroutine

  ! Each neighbour has its own weight, so that halos which were swapped would show.
  subroutine step(a)
    integer(c_int), intent(inout) :: a(:, :)
    associate (n => size(a, 1))
      a(2:n - 1, :) = mod(a(2:n - 1, :) + 3 * a(:n - 2, :) + 5 * a(3:, :) + 7 * cshift(a(2:n - 1, :), -1, 2), 65521)
    end associate
  end subroutine

  function first_cells(first, count) result(a)
    integer, intent(in) :: first, count
    integer(c_int) :: a(count, height)
    integer :: i, j
    a = reshape([((j * 31 + (first + i) * 17, i = 1, count), j = 1, height)], shape(a))
  end function

  logical function matches_a_serial_run()
    integer(c_int) :: whole(we%size * width + 2, height)
    integer :: nth, last
    last = size(whole, 1)
    whole = first_cells(0, last)
    do nth = 1, steps
      whole([1, last], :) = whole([last - 1, 2], :)
      call step(whole)
    end do
    matches_a_serial_run = all(cells(2:width + 1, :) == whole(we%rank * width + 2:(we%rank + 1) * width + 1, :))
  end function
end program
