//! A TCP proxy on loopback, whose connections obey a [`Cable`].

use std::io;
use std::net::Ipv4Addr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::Cable;
use super::cable::Fate;

/// Dropped, it ends its connections.
#[derive(Debug)]
pub(crate) struct Proxy {
    pub port: u16,
    _accepting: AbortOnDropHandle<()>,
}

/// What is done to a server's replies.
#[derive(Clone, Debug)]
pub(crate) enum Replies {
    Untouched,
    /// Kafka tells clients where to connect next. Wherever this host is followed by the server's port,
    /// the proxy's takes its place. That changes no length, so it needs no knowledge of any reply.
    Readdressed(String),
}

#[derive(Clone)]
struct Route {
    server: (String, u16),
    own_port: u16,
    replies: Replies,
}

impl Proxy {
    pub(crate) async fn start(server: (String, u16), replies: Replies, cable: Cable) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let route = Route { server, own_port: port, replies };
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                if let Some(fate) = cable.connect() {
                    connections.spawn(route.clone().carry(client, fate));
                }
            }
        });
        Ok(Self { port, _accepting: AbortOnDropHandle::new(accepting) })
    }
}

impl Route {
    async fn carry(self, mut client: TcpStream, fate: Fate) -> io::Result<()> {
        let mut server = TcpStream::connect(&self.server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((mut requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
        tokio::select! {
            biased;
            () = fate.cut.cancelled() => Ok(()),
            () = fate.silenced.cancelled() => std::future::pending().await,
            ended = tokio::io::copy(&mut requests, &mut to_server) => ended.map(drop),
            ended = self.pass_replies(&mut replies, &mut to_client) => ended,
        }
    }

    async fn pass_replies(
        &self,
        replies: &mut (impl AsyncRead + Unpin),
        client: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let Replies::Readdressed(host) = &self.replies else {
            return tokio::io::copy(replies, client).await.map(drop);
        };
        let address = |port: u16| [host.as_bytes(), &u32::from(port).to_be_bytes()].concat();
        let (theirs, ours) = (address(self.server.1), address(self.own_port));
        loop {
            let length = replies.read_u32().await?;
            let mut frame = length.to_be_bytes().to_vec();
            replies.take(length.into()).read_to_end(&mut frame).await?;
            while let Some(at) = frame.windows(theirs.len()).position(|window| window == theirs) {
                frame[at..at + ours.len()].copy_from_slice(&ours);
            }
            client.write_all(&frame).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;

    /// A proxy before a server that echoes, and that server's port.
    async fn echo(replies: Replies, cable: &Cable) -> (Proxy, u16) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (mut from, mut to) = stream.into_split();
                tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
            }
        });
        (Proxy::start(("127.0.0.1".into(), port), replies, cable.clone()).await.unwrap(), port)
    }

    async fn connect(proxy: &Proxy) -> TcpStream {
        TcpStream::connect((Ipv4Addr::LOCALHOST, proxy.port)).await.unwrap()
    }

    async fn ask(stream: &mut TcpStream, request: &[u8]) -> io::Result<Vec<u8>> {
        let mut reply = vec![0; request.len()];
        stream.write_all(request).await?;
        stream.read_exact(&mut reply).await.map(|_| reply)
    }

    #[tokio::test]
    async fn connections_are_cut_refused_and_silenced() {
        let cable = Cable::default();
        let (proxy, _) = echo(Replies::Untouched, &cable).await;
        let mut stream = connect(&proxy).await;
        assert_eq!(ask(&mut stream, b"x").await.unwrap(), b"x");
        cable.cut();
        assert!(ask(&mut stream, b"x").await.is_err());
        assert!(ask(&mut connect(&proxy).await, b"x").await.is_err());

        cable.mend();
        let mut stream = connect(&proxy).await;
        assert_eq!(ask(&mut stream, b"x").await.unwrap(), b"x");
        cable.silence();
        assert!(timeout(Duration::from_millis(200), ask(&mut stream, b"x")).await.is_err());
        assert_eq!(ask(&mut connect(&proxy).await, b"x").await.unwrap(), b"x");
    }

    #[tokio::test]
    async fn an_advertised_port_becomes_the_proxys() {
        let (proxy, port) = echo(Replies::Readdressed("host".into()), &Cable::default()).await;
        let frame = |port: u16| [b"\0\0\0\x0a<host\0\0", &port.to_be_bytes()[..], b">"].concat();
        assert_eq!(ask(&mut connect(&proxy).await, &frame(port)).await.unwrap(), frame(proxy.port));
    }
}
