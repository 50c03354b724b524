//! Where the hub and the cache are, read from the variables that Python's `huggingface_hub` reads.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, fs, io};

use qconv_error::{Context, Result, bail, ensure, error};

use crate::RepoId;

/// An access token. It has no `Display`, and its `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    pub(crate) secret: String,
    /// `None` if it came from the environment.
    file: Option<PathBuf>,
}

impl Token {
    pub fn new(secret: &str) -> Result<Self> {
        let secret = secret.trim_start_matches('\u{feff}').trim();
        ensure!(
            !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic()),
            "the access token is not one word of printable ASCII",
            hint = "copy it again from the hub's settings page"
        );
        Ok(Self { secret: secret.to_owned(), file: None })
    }

    /// Where the user keeps it.
    pub(crate) fn place(&self) -> String {
        self.file.as_ref().map_or_else(|| "HF_TOKEN".to_owned(), |file| format!("`{}`", file.display()))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

#[derive(Clone, Debug)]
pub struct HubConfig {
    pub endpoint: String,
    pub token: Option<Token>,
    /// Why the token file gave no token. A public model needs none, so that is no error yet.
    pub token_fault: Option<String>,
    /// Whether reads carry the token. A publish always does.
    pub implicit_token: bool,
    /// The folder that holds `models--OWNER--NAME`.
    pub cache: PathBuf,
    /// Whether the cache gets symbolic links where the system allows them.
    pub symlinks: bool,
    /// Where Xet remembers the chunks that a hub has. Without it, uploads go through git LFS.
    pub xet_cache: Option<PathBuf>,
    /// Whether a proxy is named that plain HTTP may go through.
    pub has_http_proxy: bool,
    pub offline: bool,
    /// Files fetched or checked at once.
    pub parallel_files: usize,
    /// How long a connection may stay silent.
    pub idle_timeout: Duration,
    /// Tries in a row that may fail without bringing a new byte.
    pub attempts: u32,
    /// The wait after the first failure. It doubles with each further one.
    pub backoff: Duration,
}

impl HubConfig {
    /// Online, without a token or Xet, and regardless of the environment.
    pub fn new(endpoint: impl Into<String>, cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: endpoint.into(),
            token: None,
            token_fault: None,
            implicit_token: true,
            cache: cache.into(),
            symlinks: true,
            xet_cache: None,
            has_http_proxy: false,
            offline: false,
            parallel_files: 8,
            idle_timeout: Duration::from_secs(30),
            attempts: 6,
            backoff: Duration::from_millis(500),
        }
    }

    pub fn from_env() -> Result<Self> {
        Self::from_variables(env::home_dir().as_deref(), &|name| env::var_os(name))
    }

    /// Parses a [`RepoId`], which may also be a URL under this endpoint.
    pub fn parse_repo(&self, text: &str) -> Result<RepoId> {
        RepoId::parse(text, Some(&self.endpoint))
    }

    fn from_variables(home: Option<&Path>, lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Self> {
        let value = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| value(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name: &str| value(name).map(|value| expand_tilde(value.into(), home));

        let cache_home = path("XDG_CACHE_HOME").or_else(|| Some(home?.join(".cache")));
        let hf_home = path("HF_HOME").or_else(|| Some(cache_home?.join("huggingface")));
        let in_hf_home = |name: &str| hf_home.as_ref().map(|folder| folder.join(name));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| in_hf_home("hub"))
            .ok_or_else(|| error!("there is no home folder to keep the download cache in", hint = "set HF_HOME"))?;

        let mut config = Self::new(text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()), cache);
        config.offline = text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")).is_some_and(is_true);
        config.symlinks = !text("HF_HUB_DISABLE_SYMLINKS").is_some_and(is_true);
        let xet_cache = path("HF_XET_CACHE").or_else(|| in_hf_home("xet"));
        config.xet_cache = xet_cache.filter(|_| !text("HF_HUB_DISABLE_XET").is_some_and(is_true));
        config.has_http_proxy =
            ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"].into_iter().any(|name| value(name).is_some());
        config.implicit_token = !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true);
        if let Some(secret) =
            text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).filter(|secret| !secret.is_empty())
        {
            config.token = Some(Token::new(&secret).context("HF_TOKEN cannot be used")?);
        } else if let Some(file) = path("HF_TOKEN_PATH").or_else(|| in_hf_home("token")) {
            match read_token(&file) {
                Ok(token) => config.token = token,
                Err(fault) => config.token_fault = Some(fault.to_string()),
            }
        }
        if let Some(given) = text("HF_HUB_DOWNLOAD_TIMEOUT") {
            let Ok(seconds @ 1..) = given.parse::<u32>() else {
                let given = given.escape_debug();
                bail!("HF_HUB_DOWNLOAD_TIMEOUT is `{given}`", hint = "set it to a whole number of seconds");
            };
            config.idle_timeout = Duration::from_secs(seconds.into());
        }
        Ok(config)
    }
}

fn is_true(value: String) -> bool {
    ["1", "on", "yes", "true"].iter().any(|yes| value.eq_ignore_ascii_case(yes))
}

fn expand_tilde(path: PathBuf, home: Option<&Path>) -> PathBuf {
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

fn read_token(path: &Path) -> Result<Option<Token>> {
    match fs::read_to_string(path) {
        Ok(secret) if secret.trim().is_empty() => Ok(None),
        Ok(secret) => match Token::new(&secret) {
            Ok(token) => Ok(Some(Token { file: Some(path.to_owned()), ..token })),
            Err(_) => bail!("the token file `{}` does not hold one word of printable ASCII", path.display()),
        },
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        Err(error) => bail!("cannot read the token file `{}`: {error}", path.display()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(variables: &[(&str, &str)]) -> Result<HubConfig> {
        let lookup = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
        HubConfig::from_variables(Some(Path::new("/no/home")), &lookup)
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let all = [("HF_HUB_CACHE", "~/c"), ("HF_HOME", "/no/hf"), ("XDG_CACHE_HOME", "/no/x"), ("HF_HOME", "")];
        let expected = ["/no/home/c", "/no/hf/hub", "/no/x/huggingface/hub", "/no/home/.cache/huggingface/hub"];
        for (first, expected) in expected.iter().enumerate() {
            assert_eq!(config(&all[first..]).unwrap().cache, Path::new(expected));
        }
        assert!(HubConfig::from_variables(None, &|_| None).unwrap_err().to_string().contains("set HF_HOME"));
    }

    #[test]
    fn the_token_comes_from_the_variable_then_the_named_file_then_the_usual_file() {
        let home = tempfile::tempdir().unwrap();
        let named = home.path().join("named");
        fs::write(&named, "hf_named\n").unwrap();
        fs::write(home.path().join("token"), "\u{feff}hf_usual\r\n").unwrap();
        let all = [
            ("HF_TOKEN", "hf_variable"),
            ("HUGGING_FACE_HUB_TOKEN", "hf_older"),
            ("HF_TOKEN_PATH", named.to_str().unwrap()),
            ("HF_HOME", home.path().to_str().unwrap()),
        ];
        let tokens = [Some("hf_variable"), Some("hf_older"), Some("hf_named"), Some("hf_usual"), None];
        for (first, expected) in tokens.iter().enumerate() {
            let config = config(&all[first..]).unwrap();
            assert_eq!(config.token.as_ref().map(|token| &*token.secret), *expected);
            assert!(!format!("{config:?}").contains("hf_"));
        }
    }

    #[test]
    fn a_malformed_token_is_refused_without_being_printed() {
        let error = format!("{:#}", config(&[("HF_TOKEN", "hf_top\nsecret")]).unwrap_err());
        assert!(error.contains("HF_TOKEN") && !error.contains("hf_top") && !error.contains("secret"), "{error}");
    }

    #[test]
    fn endpoint_switches_and_timeout_are_read() {
        assert_eq!(config(&[]).unwrap().endpoint, "https://huggingface.co");
        assert_eq!(config(&[("HF_ENDPOINT", "http://mirror.test")]).unwrap().endpoint, "http://mirror.test");
        for (value, offline) in [("1", true), ("True", true), ("ON", true), ("0", false), ("", false)] {
            assert_eq!(config(&[("HF_HUB_OFFLINE", value)]).unwrap().offline, offline);
            assert_eq!(config(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", value)]).unwrap().implicit_token, !offline);
            assert_eq!(config(&[("HF_HUB_DISABLE_SYMLINKS", value)]).unwrap().symlinks, !offline);
        }
        assert!(config(&[("TRANSFORMERS_OFFLINE", "1")]).unwrap().offline);
        assert_eq!(config(&[("HF_HUB_DOWNLOAD_TIMEOUT", "7")]).unwrap().idle_timeout, Duration::from_secs(7));
        assert!(config(&[("HF_HUB_DOWNLOAD_TIMEOUT", "0")]).is_err());
    }
}
