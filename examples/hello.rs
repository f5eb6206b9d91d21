//! Each process sends GPU memory to the next: `gpulane launch -n 2 -- hello`. Alone, it sends to itself.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let team = gpulane::Team::from_env()?; // picks a GPU, and finds the other processes
    let (context, next) = (team.context(), team.peer((team.rank() + 1) % team.size())?);
    let stream = context.cuda()?.default_stream();

    let mut numbers = context.alloc::<f32>(3)?; // GPU memory that another process can map
    stream.memcpy_htod(&[1.0, 2.0, 3.0], &mut numbers)?;
    let sent = next.send(7, numbers); // with tag 7, once the upload has ended

    let (numbers, message) = team.worker().recv(7, context.alloc::<f32>(3)?).wait()?;
    println!("{:?} arrived by {}", stream.clone_dtoh(&numbers)?, message.protocol());
    sent.wait()?;
    Ok(())
}
