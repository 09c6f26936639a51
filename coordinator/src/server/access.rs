//! Callers over plain HTTP have the same roles as others. A browser or a client of Kafka Connect cannot send a bearer
//! token, so it may give one as a password.

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};
use tailrace_proto::admin_server::Admin;

use crate::{
    Security, is_loopback,
    leader::LeaderWatcher,
    security::{LocalCaller, Principal, Role},
};

pub const SIGN_IN: &str = "Sign in with any user name and, as the password, the content of reader.token or admin.token. \
    This node must have been given that token. With TLS, a client certificate works too. Without it, \
    the node's own user and root need no token.\n";
pub const CHALLENGE: (header::HeaderName, &str) = (header::WWW_AUTHENTICATE, r#"Basic realm="Tailrace""#);

/// A request to one of the host's routes has this extension if its caller has a role.
#[derive(Clone)]
pub struct HttpCaller {
    watcher: LeaderWatcher,
    role: Role,
    principal: Principal,
}

impl HttpCaller {
    pub fn admin(&self) -> &impl Admin {
        &self.watcher
    }

    /// This method makes a request to [`Self::admin`] that has the caller's role.
    pub fn request<Q>(&self, message: Q) -> tonic::Request<Q> {
        let mut request = tonic::Request::new(message);
        request.extensions_mut().insert(self.role);
        request.extensions_mut().insert(self.principal.clone());
        request
    }

    pub fn require_admin(&self) -> Result<(), tonic::Status> {
        self.role.require(Role::Admin)
    }
}

pub(super) async fn identify(
    State((security, watcher)): State<(Security, LeaderWatcher)>,
    request: Request,
    next: Next,
) -> Response {
    let (mut parts, body) = request.into_parts();
    if let Some((role, principal)) = authenticate(&security, &parts) {
        parts.extensions.insert(HttpCaller {
            watcher,
            role,
            principal,
        });
    }
    next.run(Request::from_parts(parts, body)).await
}

pub(crate) async fn guard(State(security): State<Security>, request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    if authenticate(&security, &parts).is_none() {
        return (StatusCode::UNAUTHORIZED, [CHALLENGE], SIGN_IN).into_response();
    }
    next.run(Request::from_parts(parts, body)).await
}

fn authenticate(security: &Security, parts: &Parts) -> Option<(Role, Principal)> {
    let mut credentials = Request::from_parts(parts.clone(), ());
    // Another site can reach this port through a browser, by making its own name resolve to loopback.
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
    // A browser repeats a password that it was given for the page, also in a request that another site has made.
    let is_forged = parts.headers.contains_key(header::ORIGIN) && !parts.method.is_safe();
    let credentials = tonic::Request::from_http(credentials);
    let role = security.authenticate(&credentials).ok().filter(|_| !is_forged)?;
    // Of the routes over HTTP, only Kafka Connect's change anything.
    Some((role, security.principal(&credentials, "connect")))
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
