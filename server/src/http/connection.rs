//! One client's connection, from its first byte to its close.

use std::convert::Infallible;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::ConnectInfo;
use axum::http::{HeaderValue, Request, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::activity::{Activity, Timeouts};

/// With the request line. A connection's buffers are of this size too.
const MAX_HEADER_BYTES: usize = 64 << 10;
/// For how long what a refused client still sends is discarded: in all, and after its last byte.
const LINGER: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(5));
/// How long a connection without a running request may delay a shutdown.
const CLOSING_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    pub(super) stream: TcpStream,
    pub(super) peer: SocketAddr,
    pub(super) activity: Arc<Activity>,
}

impl Connection {
    /// Once `is_closing` is true, the running request is the last.
    pub(super) async fn serve(
        mut self,
        router: Router,
        timeouts: Timeouts,
        is_closing: watch::Receiver<bool>,
    ) {
        // Without this, a token's small packet would wait for the last one's acknowledgement.
        self.stream.set_nodelay(true).ok();
        let activity = self.activity.clone();
        let talk = async {
            if self.answer_requests(router, &is_closing).await {
                tokio::select! {
                    _ = timeout(LINGER.0, discard_input(&self.stream)) => {}
                    () = after_closing(&is_closing, CLOSING_GRACE) => {}
                }
            }
        };
        tokio::select! {
            biased;
            () = talk => {}
            () = activity.expiry(timeouts) => {}
            () = activity.dismissal.notified() => {}
        }
    }

    /// Whether it ended with a refusal of what the client may still be sending.
    async fn answer_requests(
        &mut self,
        router: Router,
        is_closing: &watch::Receiver<bool>,
    ) -> bool {
        let (router, peer, activity) =
            (TowerToHyperService::new(router), self.peer, self.activity.clone());
        let service = service_fn(|mut request: Request<Incoming>| {
            activity.begin_request(!request.body().is_end_stream());
            request.extensions_mut().insert(ConnectInfo(peer));
            request.extensions_mut().insert(activity.clone());
            let (response, reply) = (router.call(request), Reply(activity.clone()));
            async move {
                let Ok(mut response) = response.await;
                if reply.0.has_unread_body() {
                    let close = HeaderValue::from_static("close");
                    response.headers_mut().insert(header::CONNECTION, close);
                }
                let keep_reply = move |error| {
                    let _until_the_body_is_dropped = &reply;
                    error
                };
                Ok::<_, Infallible>(response.map(|body| body.map_err(keep_reply)))
            }
        });
        let mut http = http1::Builder::new();
        http.max_header_size(MAX_HEADER_BYTES).max_buf_size(MAX_HEADER_BYTES);
        // Its one timer cannot tell slow headers from a connection that is idle in a pool.
        http.header_read_timeout(None);
        let mut requests = pin!(http.serve_connection(TokioIo::new(self), service));
        let result = tokio::select! {
            biased;
            result = requests.as_mut() => result,
            () = after_closing(is_closing, Duration::ZERO) => {
                requests.as_mut().graceful_shutdown();
                match timeout(CLOSING_GRACE, requests.as_mut()).await {
                    Ok(result) => result,
                    Err(_) if activity.awaits_headers() => return false,
                    Err(_) => requests.await,
                }
            }
        };
        result.map_or_else(|error| error.is_parse(), |()| activity.has_unread_body())
    }
}

async fn after_closing(is_closing: &watch::Receiver<bool>, delay: Duration) {
    is_closing.clone().wait_for(|&is_closing| is_closing).await.ok();
    sleep(delay).await;
}

/// Closing a socket with unread input resets it, and the client would lose the reply. Many clients
/// look for a reply only when they have sent everything.
async fn discard_input(stream: &TcpStream) {
    let mut discarded = vec![0; MAX_HEADER_BYTES];
    while let Ok(Ok(())) = timeout(LINGER.1, stream.readable()).await {
        match stream.try_read(&mut discarded) {
            Ok(1..) => tokio::task::coop::consume_budget().await,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
        }
    }
}

/// Lives until all of a reply has been handed to the connection.
struct Reply(Arc<Activity>);

impl Drop for Reply {
    fn drop(&mut self) {
        self.0.end_reply();
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if read.is_ready() {
            self.activity.note_read();
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.activity.note_write(written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::thread;

    use axum::routing::get;
    use tokio::net::TcpListener;

    use super::*;

    const SHORT: Duration = Duration::from_millis(200);
    const NEVER: Duration = Duration::from_secs(3600);
    const PATIENT: Timeouts = Timeouts { headers: NEVER, idle: NEVER, reply: NEVER };

    /// Serves one connection until the server closes it, and then gives what `client` made of it.
    async fn talk<T: Send + 'static>(
        timeouts: Timeouts,
        client: impl FnOnce(std::net::TcpStream) -> T + Send + 'static,
    ) -> T {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _kept_open = socket.try_clone().unwrap();
        let client = thread::spawn(|| client(socket));
        let (stream, peer) = listener.accept().await.unwrap();
        let router = Router::new()
            .route("/slow", get(async || sleep(3 * SHORT).await))
            .route("/large", get(async || vec![0_u8; 64 << 20]));
        let (_open, is_closing) = watch::channel(false);
        let connection = Connection { stream, peer, activity: Arc::default() };
        let served = connection.serve(router, timeouts, is_closing);
        timeout(Duration::from_secs(60), served).await.expect("the connection stayed open");
        client.join().unwrap()
    }

    #[tokio::test]
    async fn headers_time_out_whether_they_are_absent_or_trickle() {
        let timeouts = Timeouts { headers: SHORT, ..PATIENT };
        assert_eq!(talk(timeouts, |mut socket| socket.read(&mut [0]).unwrap()).await, 0);
        for start in ["GET /", "GET / HTTP/1.1\r\n\r\nGET /"] {
            let trickle = move |mut socket: std::net::TcpStream| {
                socket.write_all(start.as_bytes()).unwrap();
                (0..1000).any(|_| {
                    thread::sleep(SHORT / 10);
                    socket.write_all(b"a").is_err()
                })
            };
            assert!(talk(timeouts, trickle).await, "{start}");
        }
    }

    #[tokio::test]
    async fn a_connection_is_idle_only_after_its_reply() {
        let reply = talk(Timeouts { idle: SHORT, reply: SHORT, ..PATIENT }, |mut socket| {
            socket.write_all(b"GET /slow HTTP/1.1\r\n\r\n").unwrap();
            io::read_to_string(socket).unwrap()
        });
        assert!(reply.await.starts_with("HTTP/1.1 200"));
    }

    #[tokio::test]
    async fn a_reply_that_is_not_read_is_given_up() {
        let socket = talk(Timeouts { reply: SHORT, ..PATIENT }, |mut socket| {
            socket.write_all(b"GET /large HTTP/1.1\r\n\r\n").unwrap();
            socket
        });
        let received = io::copy(&mut socket.await, &mut io::sink()).unwrap();
        assert!((1..64 << 20).contains(&received), "{received}");
    }
}
