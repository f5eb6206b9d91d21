//! A tokio server that echoes GPU payloads of any size, with a task for each client.

use std::time::Duration;

use gpulane::{Context, Endpoint, Error, Listener};

type AnyError = Box<dyn std::error::Error + Send + Sync>;

const ECHO: u64 = 1;

async fn serve(listener: Listener, clients: usize) -> Result<(), AnyError> {
    let mut sessions = tokio::task::JoinSet::new();
    for _ in 0..clients {
        sessions.spawn(echo(listener.accept().await?));
    }
    Ok(sessions.join_all().await.into_iter().collect::<Result<(), Error>>()?)
}

async fn echo(client: Endpoint) -> Result<(), Error> {
    loop {
        let message = match client.recv_am(ECHO).await.map_err(Error::from) {
            Err(Error::Closed) => return Ok(()),
            other => other?,
        };
        let space = client.worker().context().alloc::<u8>(message.payload_len())?;
        let (payload, _) = message.receive(space).await?;
        client.send(ECHO, payload).await?;
    }
}

async fn ask(server: Endpoint, len: usize) -> Result<(), AnyError> {
    let context = server.worker().context();
    let stream = context.cuda()?.default_stream();
    let bytes: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
    let mut payload = context.alloc::<u8>(len)?;
    stream.memcpy_htod(&bytes, &mut payload)?;

    server.send_am(ECHO, b"", payload).await?;
    let (echoed, _) = server.recv(ECHO, context.alloc::<u8>(len)?).await?;
    assert!(stream.clone_dtoh(&echoed)? == bytes);
    Ok(server.close().await?)
}

#[tokio::main]
async fn main() -> Result<(), AnyError> {
    let (context, sizes) = (Context::open(0)?, [1, 5000, 1 << 20]);
    let listener = context.worker()?.listen("127.0.0.1:0")?;
    let address = listener.local_addr();
    let mut tasks = tokio::task::JoinSet::new();
    tasks.spawn(serve(listener, sizes.len()));
    for len in sizes {
        let worker = context.worker()?;
        // Connecting blocks.
        let server = tokio::task::spawn_blocking(move || worker.connect_to(address)).await??;
        tasks.spawn(ask(server, len));
    }
    let results = tokio::time::timeout(Duration::from_secs(60), tasks.join_all()).await?;
    results.into_iter().collect::<Result<(), _>>()?;
    println!("echoed to {} clients", sizes.len());
    Ok(())
}
