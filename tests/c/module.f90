! What only the Fortran module can get wrong: sizes, strings, absent arguments and handles that are passed by value.
program module_test
  use, intrinsic :: iso_c_binding
  use gpulane
  implicit none
  type(gpulane_config_t) :: config
  type(gpulane_gpu_t) :: gpu
  type(gpulane_path_t) :: path
  type(gpulane_result_t) :: result
  type(gpulane_options_t) :: options
  type(gpulane_blocks_t) :: blocks
  type(gpulane_item_t) :: items(2)
  type(gpulane_team_info_t) :: info
  type(gpulane_context_t) :: context
  type(gpulane_worker_t) :: worker
  type(gpulane_listener_t) :: listener
  type(gpulane_endpoint_t) :: peer
  type(gpulane_request_t) :: request
  type(gpulane_region_t) :: region
  type(gpulane_rkey_t) :: key
  type(gpulane_plan_t) :: plan
  type(c_ptr) :: memory(2)
  integer(c_int64_t), target :: word = 40
  integer(c_int) :: port
  character(40) :: at

  if (any([config%struct_size, gpu%struct_size, path%struct_size, result%struct_size, options%struct_size, &
           blocks%struct_size, items(1)%struct_size, info%struct_size] /= &
          [c_sizeof(config), c_sizeof(gpu), c_sizeof(path), c_sizeof(result), c_sizeof(options), &
           c_sizeof(blocks), c_sizeof(items(1)), c_sizeof(info)])) error stop 'sizes'
  if (gpulane_worker_create(context, worker) /= GPULANE_ERROR_INVALID_ARGUMENT) error stop 'a null handle'
  if (gpulane_error_message() /= '`context` is NULL') error stop 'the message'

  call check(gpulane_context_create(0, gpulane_config_t(flags=GPULANE_CONFIG_STRICT), context))
  call check(gpulane_gpu_query(context, 0, gpu))
  if (index(gpulane_string(gpu%uuid), 'GPU-') /= 1 .or. len(gpulane_string(gpu%uuid)) /= 40) error stop 'a string'
  call check(gpulane_worker_create(context, worker))
  call check(gpulane_listen(worker, '127.0.0.1:0' // c_null_char, port, listener))
  write (at, '(a, i0)') '127.0.0.1:', port
  call check(gpulane_connect_to(worker, at // c_null_char, peer))

  call check(gpulane_register(worker, c_loc(word), c_sizeof(word), GPULANE_RIGHTS_READ_WRITE, key, region))
  call check(gpulane_atomic(peer, GPULANE_ATOMIC_ADD, 2_c_int64_t, 0_c_int64_t, 8_c_size_t, key, 0_c_size_t, request))
  call check(gpulane_wait(request, 30.0_c_double, result))
  call check(gpulane_deregister(region))
  if (result%value /= 40 .or. word /= 42 .or. c_associated(request%ptr)) error stop 'an atomic'

  call check(gpulane_alloc(context, GPULANE_MEMORY_CUDA, 8_c_size_t, memory(1)))
  call check(gpulane_alloc(context, GPULANE_MEMORY_CUDA, 8_c_size_t, memory(2)))
  items(1) = gpulane_item_t(kind=GPULANE_ITEM_SEND, endpoint=peer, buffer=memory(1), size=8)
  items(2) = gpulane_item_t(kind=GPULANE_ITEM_RECV, buffer=memory(2), size=8)
  call check(gpulane_accept(listener, GPULANE_FOREVER, items(2)%endpoint))
  call check(gpulane_plan_create(worker, items, 2_c_size_t, 0.0_c_double, plan))
  call check(gpulane_plan_start(plan, 0_c_intptr_t))
  call check(gpulane_plan_wait(plan, GPULANE_FOREVER))
  print '(a)', 'the module works'

contains

  subroutine check(status)
    integer(c_int), intent(in) :: status
    if (status /= GPULANE_OK) error stop gpulane_error_message()
  end subroutine
end program
