//! The page needs the reader's role. A browser cannot send a bearer token, so it may give one as a password.

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};

use crate::{Security, is_loopback, security::LocalCaller};

const REFUSAL: &str = "Sign in with any user name and, as the password, the content of reader.token or admin.token. \
    This node must have been given that token. With TLS, a client certificate works too. Without it, \
    the node's own user and root need no token.\n";

pub(super) async fn guard(State(security): State<Security>, request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let mut credentials = Request::from_parts(parts.clone(), ());
    // Another site can read this page through a browser, by making its own name resolve to loopback.
    let host = parts
        .uri
        .host()
        .or_else(|| parts.headers.get(header::HOST)?.to_str().ok());
    if !host.is_some_and(is_loopback) {
        credentials.extensions_mut().remove::<LocalCaller>();
    }
    if let Some(bearer) = parts.headers.get(header::AUTHORIZATION).and_then(password_as_bearer) {
        credentials.headers_mut().insert(header::AUTHORIZATION, bearer);
    }
    if security.authenticate(&tonic::Request::from_http(credentials)).is_err() {
        let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="Tailrace""#)];
        return (StatusCode::UNAUTHORIZED, challenge, REFUSAL).into_response();
    }
    next.run(Request::from_parts(parts, body)).await
}

fn password_as_bearer(header: &HeaderValue) -> Option<HeaderValue> {
    let (_, encoded) = header
        .to_str()
        .ok()?
        .split_once(' ')
        .filter(|(it, _)| it.eq_ignore_ascii_case("basic"))?;
    let decoded = base64_simd::STANDARD.decode_to_vec(encoded).ok()?;
    let (_user, password) = str::from_utf8(&decoded).ok()?.split_once(':')?;
    format!("Bearer {}", password.trim()).try_into().ok()
}
