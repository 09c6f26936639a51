//! This transport carries gRPC over the simulated network. It takes the place of HTTP/2 and TCP: each call is a pipe in
//! either direction, between the real clients and the real services.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Status,
    body::Body,
    codegen::{Bytes, http},
    service::Routes,
};
use tower::{ServiceExt, service_fn};

use super::network::{Network, Path, Pipe};
use crate::peers::{Channel, Dial};

enum Part {
    ResponseHead(http::response::Parts),
    Frame(Frame<Bytes>),
    End,
}

type Inbox = mpsc::UnboundedReceiver<Option<Part>>;

pub fn address(host: usize) -> String {
    format!("n{host}:7400")
}

#[derive(Clone, Default)]
pub struct Transport {
    pub network: Network,
    listening: Arc<Mutex<BTreeMap<usize, (Handle, Routes)>>>,
}

impl Transport {
    pub fn listen(&self, host: usize, routes: Routes) {
        self.listening
            .lock()
            .insert(host, (Handle::current(), routes.prepare()));
    }

    pub fn close(&self, host: usize) {
        self.listening.lock().remove(&host);
    }

    pub fn dial_from(&self, from: usize) -> Dial {
        let transport = self.clone();
        Box::new(move |address| {
            let to = address
                .strip_prefix('n')
                .and_then(|rest| rest.strip_suffix(":7400")?.parse().ok());
            let (to, transport) = (
                to.expect("only the world's own addresses are dialled"),
                transport.clone(),
            );
            Ok(Channel::new(service_fn(move |request| {
                transport.clone().call(from, to, request)
            })))
        })
    }

    async fn call(self, from: usize, to: usize, request: http::Request<Body>) -> Result<http::Response<Body>, Status> {
        let (up, requested) = self.network.pipe(Path {
            from,
            to,
            is_reply: false,
        });
        let (down, mut replied) = self.network.pipe(Path {
            from: to,
            to: from,
            is_reply: true,
        });
        let (head, body) = request.into_parts();
        up.on_arrival(move |is_whole| {
            let listener = self.listening.lock().get(&to).cloned().filter(|_| is_whole);
            listener
                .map(|(runtime, routes)| runtime.spawn(answer(routes, head, requested, down)))
                .is_some()
        });
        // The pipe outlasts the request, since dropping it cancels the call.
        let sending = AbortOnDropHandle::new(tokio::spawn(async move {
            send_body(body, &up).await;
            std::future::pending::<()>().await;
        }));
        let Some(Some(Part::ResponseHead(head))) = replied.recv().await else {
            return Err(reset());
        };
        let frames = frames(replied).inspect(move |_| _ = &sending);
        Ok(http::Response::from_parts(head, Body::new(StreamBody::new(frames))))
    }
}

async fn answer(routes: Routes, head: http::request::Parts, mut requested: Inbox, down: Pipe<Part>) {
    let (forward, body) = mpsc::unbounded_channel();
    let respond = async {
        let request = http::Request::from_parts(head, Body::new(StreamBody::new(frames(body))));
        let Ok(response) = routes.oneshot(request).await;
        let (head, body) = response.into_parts();
        down.send(Part::ResponseHead(head));
        send_body(body, &down).await;
    };
    let hang_up = async {
        while let Some(Some(part)) = requested.recv().await {
            let _ = forward.send(Some(part));
            // A server may act on what it has read before it reads that the caller gave up.
            if !requested.is_empty() && rand::random_ratio(1, 8) {
                tokio::task::yield_now().await;
            }
        }
    };
    tokio::select! {
        biased;
        () = hang_up => {}
        () = respond => {}
    }
}

async fn send_body(mut body: Body, pipe: &Pipe<Part>) {
    while let Some(frame) = body.frame().await {
        let Ok(frame) = frame else { return };
        pipe.count(frame.data_ref().map_or(0, Bytes::len));
        pipe.send(Part::Frame(frame));
    }
    pipe.send(Part::End);
}

fn frames(inbox: Inbox) -> impl Stream<Item = Result<Frame<Bytes>, Status>> {
    let parts = UnboundedReceiverStream::new(inbox).chain(stream::iter([None]));
    let parts = parts.take_while(|part| std::future::ready(!matches!(part, Some(Part::End))));
    parts.map(|part| {
        if let Some(Part::Frame(frame)) = part {
            Ok(frame)
        } else {
            Err(reset())
        }
    })
}

fn reset() -> Status {
    Status::unavailable("connection reset")
}
