//! Two processes that already use cudarc swap a `CudaSlice`.

use std::process::Command;

use cudarc::driver::CudaContext;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let cuda = CudaContext::new(0)?;
    let stream = cuda.default_stream();
    let worker = gpulane::Context::from_cuda(&cuda)?.worker()?;

    let (peer, child, ours, theirs) = match std::env::args().nth(1) {
        Some(parent) => (worker.connect_to(parent)?, None, 2.0f32, 1.0),
        None => {
            let listener = worker.listen("127.0.0.1:0")?;
            let child =
                Command::new(std::env::current_exe()?).arg(listener.local_addr().to_string()).spawn()?;
            (listener.accept().wait()?, Some(child), 1.0, 2.0)
        }
    };

    let sent = peer.send(7, stream.clone_htod(&vec![ours; 1 << 18])?);
    let (received, _) = peer.recv(7, stream.alloc_zeros::<f32>(1 << 18)?).wait()?;
    sent.wait()?;
    assert!(stream.clone_dtoh(&received)?.iter().all(|&value| value == theirs));

    if let Some(mut child) = child {
        assert!(child.wait()?.success());
        println!("swapped 1 MiB over {}", peer.path().lane());
    }
    Ok(())
}
