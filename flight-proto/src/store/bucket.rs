//! A store under a prefix of a bucket. Credentials come from each cloud's usual variables.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use itertools::Itertools;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode};
use url::Url;
use uuid::Uuid;

use super::Store;
use crate::{Error, Kind, Result, bail, error};

/// The pauses before each try of a write that a server refuses without storing another.
const CONFLICT_PAUSES_MS: [u64; 4] = [0, 20, 100, 500];

#[derive(Debug)]
pub struct Bucket {
    pub objects: PrefixStore<Box<dyn ObjectStore>>,
    url: String,
}

impl Bucket {
    pub(super) fn new(url: &Url) -> Result<Self> {
        if url.password().is_some() || url.query().is_some() {
            bail!(Misconfigured, "a bucket's URL takes no credentials; set them as variables");
        }
        if !matches!(url.scheme(), "s3" | "gs" | "az" | "abfs" | "abfss") {
            bail!(Misconfigured, "{url} is not a directory, or an s3://, gs:// or az:// URL");
        }
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok()?.to_lowercase();
            ["aws_", "google_", "azure_"].iter().find(|cloud| name.starts_with(**cloud))?;
            Some((name, value.into_string().ok()?))
        });
        // A file is sent in one request, for which the default of 30 seconds can be short.
        let options = [("timeout".to_owned(), "5m".to_owned())].into_iter().chain(variables);
        let (objects, prefix) = object_store::parse_url_opts(url, options)
            .map_err(|cause| error!(Misconfigured, "cannot open {url}: {cause}"))?;
        let url = url.as_str().trim_end_matches('/').to_owned();
        Ok(Self { objects: PrefixStore::new(objects, prefix), url })
    }

    /// Refuses a server that ignores create-if-absent, on which two commits could overwrite each other.
    pub(super) async fn probed(self) -> Result<Self> {
        let name = format!("probe-{}", Uuid::new_v4());
        self.first_request(self.create(&name, Bytes::new())).await?;
        let overwrote = self.create(&name, Bytes::new()).await?;
        self.delete(&name).await?;
        if overwrote {
            bail!(Misconfigured, "the server of {} ignores If-None-Match on PUT", self.url);
        }
        Ok(self)
    }

    /// Start-up does not wait as long as a large upload may take.
    pub async fn first_request<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = tokio::time::timeout(Duration::from_secs(30), request).await;
        answer.unwrap_or_else(|_| {
            Err(error!(Unavailable, "cannot reach {}: it does not answer", self.url))
        })
    }

    pub fn failure(&self, verb: &str, name: &str, cause: object_store::Error) -> Error {
        let causes = std::iter::successors(Some(&cause as &dyn std::error::Error), |c| c.source());
        let (outer, root) = (cause.to_string(), causes.last().map(ToString::to_string));
        let root = root.filter(|root| !outer.contains(root)).map(|root| format!("({root})"));
        let words = outer.split_whitespace().chain(root.as_deref()).join(" ");
        let hint = if words.contains("scheme is not allowed") {
            "; for plain HTTP set AWS_ALLOW_HTTP=true"
        } else {
            ""
        };
        error!(Unavailable, "cannot {verb} {}: {words}{hint}", self.locate(name))
    }
}

#[async_trait]
impl Store for Bucket {
    fn locate(&self, name: &str) -> String {
        format!("{}/{name}", self.url)
    }

    /// The library reports S3's 409 as `AlreadyExists` too, though that only means that another
    /// write of the name was under way, which may have failed.
    async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        let path = Path::from(name);
        let put = || self.objects.put_opts(&path, bytes.clone().into(), PutMode::Create.into());
        let unknown =
            |cause| Error { kind: Kind::OutcomeUnknown, ..self.failure("write", name, cause) };
        for pause in CONFLICT_PAUSES_MS {
            if pause > 0 {
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            match again(put).await {
                Ok(_) => return Ok(true),
                Err(object_store::Error::AlreadyExists { .. }) => {}
                Err(cause) => return Err(unknown(cause)),
            }
            match self.objects.head(&path).await {
                Ok(_) => return Ok(false),
                Err(object_store::Error::NotFound { .. }) => {}
                Err(cause) => return Err(unknown(cause)),
            }
        }
        bail!(
            OutcomeUnknown,
            "cannot write {}: the server reports a conflict, and has no such object",
            self.locate(name)
        )
    }

    async fn read(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let (path, options) = (Path::from(name), GetOptions::new().with_range(range.clone()));
        match async { self.objects.get_opts(&path, options).await?.bytes().await }.await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => match (range, self.objects.head(&path).await) {
                (Some(range), Ok(object)) if object.size <= range.start => Ok(Some(Bytes::new())),
                _ => Err(self.failure("read", name, cause)),
            },
        }
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let listing = self.objects.list_with_delimiter(Some(&folder.into())).await;
        let objects = listing.map_err(|cause| self.failure("list", folder, cause))?.objects;
        Ok(objects.iter().filter_map(|object| object.location.filename().map(Into::into)).collect())
    }

    async fn delete(&self, name: &str) -> Result<()> {
        let path = Path::from(name);
        match again(|| self.objects.delete(&path)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(self.failure("delete", name, cause)),
        }
    }
}

/// The library does not repeat these requests when the server has closed an idle connection. Ours
/// may be repeated: whoever finds a name taken looks at what has it.
async fn again<T, F: Future<Output = object_store::Result<T>>>(
    request: impl Fn() -> F,
) -> object_store::Result<T> {
    match request().await {
        Err(object_store::Error::Generic { .. }) => request().await,
        outcome => outcome,
    }
}
