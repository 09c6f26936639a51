//! This module makes sure that a call which fails still gets an answer that its caller can read.

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, StatusCode},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http_body_util::BodyExt;
use tailrace_supervision::catching;
use tonic::Status;

const MESSAGE: &str = "grpc-message";
/// A status travels in a header, which may triple its size, and many clients drop a call whose headers exceed 8 kB.
const LONGEST_MESSAGE_BYTES: usize = 2400;

pub(super) async fn answer_readably(request: Request, next: Next) -> Response {
    let is_grpc = request
        .headers()
        .get("content-type")
        .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
    let response = catching(next.run(request)).await;
    if !is_grpc {
        return response.unwrap_or_else(|| StatusCode::INTERNAL_SERVER_ERROR.into_response());
    }
    let defect = || Status::aborted("a defect in Tailrace, shown in the node's log; please report it").into_http();
    let mut response = response.unwrap_or_else(defect);
    shorten_status(response.headers_mut());
    if response.headers().contains_key(Status::GRPC_STATUS) {
        return response;
    }
    // A call that has begun to answer gives its status in the trailers.
    response.map(|body| {
        Body::new(body.map_frame(|mut frame| {
            if let Some(trailers) = frame.trailers_mut() {
                shorten_status(trailers);
            }
            frame
        }))
    })
}

fn shorten_status(headers: &mut HeaderMap) {
    if headers
        .get(MESSAGE)
        .is_some_and(|message| message.len() > LONGEST_MESSAGE_BYTES)
        && let Some(status) = Status::from_header_map(headers)
    {
        // This call fails only for a header that is not encoded, and this one is.
        let _ = Status::new(status.code(), shorten(status.message())).add_header(headers);
    }
}

/// This function keeps both ends, since an error starts with what failed and ends with why. Long lines are cut first,
/// so that one which quotes the input does not crowd out the others.
fn shorten(message: &str) -> String {
    if message.len() <= LONGEST_MESSAGE_BYTES {
        return message.to_owned();
    }
    let lines: Vec<_> = message
        .lines()
        .map(|line| cut_middle(line, LONGEST_MESSAGE_BYTES / 3))
        .collect();
    cut_middle(&lines.join("\n"), LONGEST_MESSAGE_BYTES)
}

fn cut_middle(text: &str, longest: usize) -> String {
    const GAP: &str = " [...] ";
    if text.len() <= longest {
        return text.to_owned();
    }
    let kept = (longest - GAP.len()) / 2;
    let (head, tail) = (
        text.floor_char_boundary(kept),
        text.ceil_char_boundary(text.len() - kept),
    );
    format!("{}{GAP}{}", &text[..head], &text[tail..])
}
