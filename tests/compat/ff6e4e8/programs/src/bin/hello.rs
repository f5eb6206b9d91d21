//! Connects two workers and sends a `CudaSlice`. A peer in another process or on another host needs no other calls.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = gpulane::Context::open(0)?;
    let stream = context.cuda()?.default_stream();

    let listener = context.worker()?.listen("127.0.0.1:0")?;
    let client = context.worker()?.connect_to(listener.local_addr())?;
    let server = listener.accept().wait()?;

    let sent = client.send(7, stream.clone_htod(&[1.0f32, 2.0, 3.0])?);
    let (numbers, message) = server.recv(7, stream.alloc_zeros::<f32>(3)?).wait()?;
    sent.wait()?;
    println!("{:?} arrived with tag {}", stream.clone_dtoh(&numbers)?, message.tag());
    Ok(())
}
