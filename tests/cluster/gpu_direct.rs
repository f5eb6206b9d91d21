//! When GPU memory is handed to UCX, on a UCX that pretends to have CUDA and RDMA.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpulane::{Context, StreamGroup};
use gpulane_testkit::{Channel, Launch, Test, need_ucx, program, scratch, sim_control, skip};

use crate::loading::library_path;
use crate::support::{Kind, assert_same, pattern};

const LEN: usize = 1 << 20;

pub fn tests() -> Vec<Test> {
    let test = |name: &str, peermem: bool, fabric: bool| {
        let flag = |on| if on { "1" } else { "0" };
        Test::simulated(format!("gpu_direct::{name}"), "h100-1", move || run(peermem, fabric))
            .env("GPULANE_LANES", "ucx")
            .env("UCX_TLS", "tcp,self")
            .env("PRETEND_PEERMEM", flag(peermem))
            .env("PRETEND_FABRIC", flag(fabric))
    };
    let flushes = |machine: &'static str, expected: u64| {
        let body = move || {
            need_ucx();
            let mut peer = Launch::new().env("GPULANE_UCX_PATH", build_library()).spawn(count_flushes);
            assert_eq!(peer.recv::<u64>(), expected);
        };
        Test::simulated(
            format!("gpu_direct::a_remote_write_on_{machine}_takes_{expected}_flushes"),
            machine,
            body,
        )
        .env("GPULANE_LANES", "ucx")
        .env("UCX_TLS", "tcp,self")
        .env("PRETEND_PEERMEM", "1")
        .env("PRETEND_FABRIC", "1")
    };
    vec![
        test("memory_that_registers_goes_to_ucx_with_its_context", true, true),
        test("memory_that_does_not_register_is_staged", false, true),
        test("memory_for_a_peer_without_rdma_is_staged", true, false),
        flushes("dgx1-v100", 1),
        flushes("h100-1", 0),
    ]
}

fn build_library() -> PathBuf {
    let (path, real) = (scratch().join("libpretend.so"), library_path());
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-x", "c", "-", "-Wl,--no-as-needed", "-l:libucp.so.0", "-ldl", "-o"])
        .arg(&path);
    if let Some(folder) = Path::new(&real).parent().filter(|folder| folder.is_absolute()) {
        cc.arg("-L").arg(folder).arg(format!("-Wl,-rpath,{}", folder.display()));
    }
    let Ok(mut cc) = cc.stdin(Stdio::piped()).spawn() else { skip("needs a C compiler") };
    cc.stdin.take().unwrap().write_all(include_bytes!("pretend_rdma.c")).unwrap();
    assert!(cc.wait().unwrap().success());
    path
}

fn run(peermem: bool, fabric: bool) {
    need_ucx();
    let library = build_library();
    let mut peer = Launch::new().env("GPULANE_UCX_PATH", &library).spawn(transfer);
    peer.send(&(peermem, fabric));
    peer.join();
    let mut doctor = Command::new(program("gpulane"));
    let report =
        doctor.arg("doctor").env("GPULANE_UCX_PATH", &library).env_remove("GPULANE_LANES").output().unwrap();
    let report = String::from_utf8(report.stdout).unwrap();
    let expected = if peermem { "for host and GPU memory" } else { "cannot register the memory of GPU 0" };
    assert!(report.contains(expected), "{report}");
}

fn counter(name: &CStr) -> i32 {
    let path = CString::new(std::env::var("GPULANE_UCX_PATH").unwrap()).unwrap();
    // SAFETY: the library is loaded, and has these integers.
    unsafe {
        libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_LAZY), name.as_ptr()).cast::<i32>().read_volatile()
    }
}

fn transfer(parent: &mut Channel) {
    let ((peermem, fabric), context): ((bool, bool), _) = (parent.recv(), Context::open(0).unwrap());
    let (worker, data) = (context.worker().unwrap(), pattern(LEN, 1));
    let own = worker.connect(&worker.address().unwrap()).unwrap();
    own.send(0, ()).wait().unwrap();
    worker.recv(0, ()).wait().unwrap();
    assert!(!Context::host().unwrap().ucx_info().unwrap().gpu_direct);
    assert_eq!(sim_control::call_count("cuDevicePrimaryCtxRetain"), 0, "host memory needs no context");

    // The receiving thread has no context, and neither has the progress thread.
    let receive = |tag| {
        let receiver = || worker.recv(tag, vec![0u8; LEN]).wait().unwrap().0;
        assert_same(&std::thread::scope(|scope| scope.spawn(receiver).join().unwrap()), &data, tag);
    };
    let buffer = Kind::CUDA.holding(&context, &data);
    let stream = context.cuda().unwrap().new_stream().unwrap();
    let on_gpu = buffer.on_gpu();
    let group = StreamGroup::new(&stream).send(&own, 1, &on_gpu).commit().unwrap();
    receive(1);
    group.wait().unwrap();
    assert_eq!(counter(c"gpu_sends"), 0, "UCX got GPU memory while a stream was held");

    let sending = own.send(2, Kind::CUDA.holding(&context, &data));
    receive(2);
    sending.wait().unwrap();
    assert_eq!(counter(c"gpu_sends") > 0, peermem && fabric);

    context.cuda().unwrap().bind_to_thread().unwrap();
    assert_eq!(context.ucx_info().unwrap().gpu_direct, peermem);
    assert_eq!(counter(c"started_in_a_context"), 0, "UCX would have changed the context's flags");
}

fn count_flushes(parent: &mut Channel) {
    let (context, data) = (Context::open(0).unwrap(), pattern(LEN, 1));
    let worker = context.worker().unwrap();
    let own = worker.connect(&worker.address().unwrap()).unwrap();
    let sending = own.send(1, Kind::CUDA.holding(&context, &data));
    let (buffer, _) = worker.recv(1, Kind::CUDA.zeros(&context, LEN)).wait().unwrap();
    assert_eq!(counter(c"gpu_fetches"), 1);
    parent.send(&sim_control::call_count("cuFlushGPUDirectRDMAWrites"));
    assert_same(&buffer.bytes(), &data, "the message");
    sending.wait().unwrap();
}
