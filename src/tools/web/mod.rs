//! The built-in web tools, which run in the server. `tools.json` describes them.

mod extract;
mod markup;
pub mod page;
mod search;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use reqwest::{ClientBuilder, Response};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

pub(super) use self::extract::web_extract;
pub(super) use self::search::web_search;

const MAX_BODY_BYTES: usize = 10 << 20;
const SMALL_BODY_BYTES: usize = 512 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

type Result<T> = std::result::Result<T, String>;

/// For the whole server, whose memory they take.
static LARGE_BODIES: Semaphore = Semaphore::const_new(64);
/// Reading the system's certificates takes too long to repeat. Without any, plain HTTP still works.
static TLS: LazyLock<ClientConfig> = LazyLock::new(|| {
    let builder = ClientConfig::builder_with_provider(Arc::new(crate::util::tls_provider()));
    let builder = builder.with_safe_default_protocol_versions().expect("the provider has them");
    let verified = builder.clone().with_platform_verifier();
    verified.unwrap_or_else(|_| builder.with_root_certificates(RootCertStore::empty())).with_no_client_auth()
});

/// It follows no redirect, which could lead past a check or take a key elsewhere.
fn client() -> ClientBuilder {
    let builder = reqwest::Client::builder().tls_backend_preconfigured(TLS.clone()).timeout(PATIENCE);
    builder.redirect(reqwest::redirect::Policy::none()).user_agent(concat!("toolcell/", env!("CARGO_PKG_VERSION")))
}

struct Body {
    bytes: Vec<u8>,
    _place: Option<SemaphorePermit<'static>>,
}

/// The limit is on the body as it is once uncompressed.
async fn body_of(mut response: Response) -> Result<Body> {
    if !response.status().is_success() {
        return Err(format!("it answered {}", response.status()));
    }
    let (mut bytes, mut place) = (Vec::new(), None);
    while let Some(chunk) = response.chunk().await.map_err(explain)? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > MAX_BODY_BYTES {
            return Err(format!("it is larger than {} MiB", MAX_BODY_BYTES >> 20));
        } else if bytes.len() > SMALL_BODY_BYTES && place.is_none() {
            place = LARGE_BODIES.acquire().await.ok();
        }
    }
    Ok(Body { bytes, _place: place })
}

fn too_slow() -> String {
    format!("it took more than {} s", PATIENCE.as_secs())
}

/// Its first cause, which never has the address and so no password in that.
fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    if error.is_timeout() { too_slow() } else { causes.last().unwrap_or(&error).to_string() }
}
