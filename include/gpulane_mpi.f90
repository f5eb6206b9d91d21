! gpulane_mpi.h for Fortran. Compile it after gpulane.f90, with your MPI's compiler.
module gpulane_mpi
  use, intrinsic :: iso_c_binding
  use gpulane
  use mpi_f08
  implicit none
  private
  public :: gpulane_team_from_mpi

  ! It takes the communicators of mpi_f08, and the integers of the module mpi and of mpif.h.
  interface gpulane_team_from_mpi
    module procedure from_type, from_integer
  end interface

contains

  function all_gather(part, all, size, comm) bind(C, name='') result(error)
    integer(c_size_t), value :: size
    integer(c_int8_t), intent(in) :: part(size)
    integer(c_int8_t), intent(inout) :: all(*)
    type(MPI_Comm), intent(in) :: comm
    integer(c_int) :: error
    integer :: code
    call MPI_Allgather(part, int(size), MPI_BYTE, all, int(size), MPI_BYTE, comm, code)
    error = int(code, c_int)
  end function

  function from_type(context, comm, team) result(status)
    type(gpulane_context_t), intent(in) :: context
    type(MPI_Comm), intent(in), target :: comm
    type(gpulane_team_t), intent(inout) :: team
    integer(c_int) :: status
    logical :: has_started, has_ended, is_inter
    integer :: rank, size
    is_inter = .true.
    rank = 0
    size = 0
    call MPI_Initialized(has_started)
    call MPI_Finalized(has_ended)
    if (has_started .and. .not. has_ended .and. comm /= MPI_COMM_NULL) call MPI_Comm_test_inter(comm, is_inter)
    if (.not. is_inter) then
      call MPI_Comm_rank(comm, rank)
      call MPI_Comm_size(comm, size)
    end if
    status = gpulane_team_from_all_gather(context, int(rank, c_int), int(size, c_int), c_funloc(all_gather), &
        c_loc(comm), 1_c_int, team)
  end function

  function from_integer(context, comm, team) result(status)
    type(gpulane_context_t), intent(in) :: context
    integer, intent(in) :: comm
    type(gpulane_team_t), intent(inout) :: team
    integer(c_int) :: status
    status = from_type(context, MPI_Comm(comm), team)
  end function
end module
