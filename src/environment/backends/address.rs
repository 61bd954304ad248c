//! What `--env` names. No part of it can pass for an option of the program that it goes to.

use std::fmt;

use crate::util::shorten;

const FORMS: &str = "an environment is local, ssh://[USER@]HOST[:PORT], docker://IMAGE, podman://IMAGE, \
                     apptainer://IMAGE, singularity://IMAGE, modal://IMAGE, daytona://IMAGE or exec://PROGRAM";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Ssh(Login),
    Container { engine: String, image: String },
    Apptainer { program: String, image: String },
    Cloud { vendor: String, image: String },
    Program(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
}

impl Address {
    /// Whether paths mean what they do on this machine.
    pub fn shares_files(&self) -> bool {
        matches!(self, Address::Container { .. } | Address::Apptainer { .. })
    }

    /// `None` for this machine.
    pub fn parse(text: &str) -> Result<Option<Self>, String> {
        let text = text.trim();
        if text == "local" {
            return Ok(None);
        }
        let unknown = || format!("{:?} is not known; {FORMS}", shorten(text, 200));
        let (scheme, rest) = text.split_once("://").ok_or_else(unknown)?;
        if rest.is_empty() || rest.starts_with('-') || rest.contains(char::is_control) {
            return Err(format!(
                "in {:?}, the host or the image is empty, starts with `-`, or has a control character",
                shorten(text, 200)
            ));
        }
        let (scheme, image) = (scheme.to_ascii_lowercase(), rest.to_owned());
        Ok(Some(match &*scheme {
            "ssh" => Address::Ssh(Login::parse(rest)?),
            "docker" | "podman" => Address::Container { engine: scheme, image },
            "apptainer" | "singularity" => Address::Apptainer { program: scheme, image },
            "modal" | "daytona" => Address::Cloud { vendor: scheme, image },
            "exec" => Address::Program(image),
            _ => return Err(unknown()),
        }))
    }
}

impl Login {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.strip_suffix('/').unwrap_or(text);
        let (user, place) = text.rsplit_once('@').map_or((None, text), |(user, place)| (Some(user), place));
        if user.is_some_and(|user| user.contains(':')) {
            return Err("ssh:// takes no password; use a key or an agent");
        } else if place.contains('/') {
            return Err("ssh:// takes no path; name the folder with --workspace");
        }
        let (host, port) = match place.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some(bracketed) => bracketed,
            None => place.split_at(place.find(':').unwrap_or(place.len())),
        };
        let number = || port.strip_prefix(':')?.parse().ok().filter(|port| *port > 0);
        let port = (!port.is_empty()).then(|| number().ok_or("the port must be from 1 to 65535")).transpose()?;
        // ssh may put either in a ProxyCommand, which a shell reads.
        let is_plain = |word: &str| {
            word.starts_with(|first| first != '-') && word.chars().all(|c| c.is_alphanumeric() || "._-+:%@".contains(c))
        };
        match is_plain(host) && user.is_none_or(is_plain) {
            true => Ok(Login { user: user.map(Into::into), host: host.into(), port }),
            false => Err("the user or the host is empty, starts with `-`, or has a sign that no name has"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Address::Ssh(Login { user, host, port }) => {
                let user = user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
                let port = port.map(|port| format!(":{port}")).unwrap_or_default();
                if host.contains(':') {
                    write!(out, "ssh://{user}[{host}]{port}")
                } else {
                    write!(out, "ssh://{user}{host}{port}")
                }
            }
            Address::Container { engine: scheme, image }
            | Address::Apptainer { program: scheme, image }
            | Address::Cloud { vendor: scheme, image } => write!(out, "{scheme}://{image}"),
            Address::Program(program) => write!(out, "exec://{program}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_back_as_it_was_written() {
        for text in ["ssh://box", "ssh://a@b.test@[::1]:22", "docker://a/b:1@sha256:0", "apptainer:///my images/é.sif"]
        {
            assert_eq!(Address::parse(&format!(" {text}\r\n")).unwrap().unwrap().to_string(), text);
        }
        assert_eq!(Address::parse("local"), Ok(None));
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, named) in [
            ("docker", "docker://IMAGE"),
            ("lxc://a", "not known"),
            ("docker://", "empty"),
            ("docker://--privileged", "`-`"),
            ("ssh://a@-oProxyCommand=x", "`-`"),
            ("ssh://`id`", "sign"),
            ("ssh://a:secret@b", "no password"),
            ("ssh://b/work", "--workspace"),
            ("ssh://b:0", "port"),
            ("ssh://[::1]22", "port"),
        ] {
            let message = Address::parse(text).unwrap_err();
            assert!(message.contains(named) && !message.contains("secret"), "{text}: {message}");
        }
    }
}
