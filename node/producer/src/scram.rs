//! This module has the client's side of SCRAM (RFC 5802). The general crates normalise a password, which Kafka does not.

use std::ops::RangeInclusive;

use base64_simd::STANDARD as BASE64;
use openssl::error::ErrorStack;
use openssl::hash::{MessageDigest, hash};
use openssl::pkey::PKey;
use openssl::sign::Signer;
use rand::distr::{Alphanumeric, SampleString};

/// Fewer rounds would make the proof easy to crack, and more would hold up the thread.
const ITERATIONS: RangeInclusive<usize> = 4096..=100_000;
const NONCE_LENGTH: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScramDigest {
    Sha256,
    Sha512,
}

impl ScramDigest {
    pub(crate) fn mechanism(self) -> &'static str {
        match self {
            Self::Sha256 => "SCRAM-SHA-256",
            Self::Sha512 => "SCRAM-SHA-512",
        }
    }
}

pub struct Scram {
    digest: MessageDigest,
    user: String,
    nonce: String,
}

#[derive(Debug)]
pub struct Proof {
    pub message: String,
    /// Only a broker that knows the password can give this answer.
    pub expected_answer: String,
}

impl Scram {
    pub fn new(digest: ScramDigest, user: &str) -> Self {
        Self {
            digest: match digest {
                ScramDigest::Sha256 => MessageDigest::sha256(),
                ScramDigest::Sha512 => MessageDigest::sha512(),
            },
            user: user.replace('=', "=3D").replace(',', "=2C"),
            nonce: Alphanumeric.sample_string(&mut rand::rng(), NONCE_LENGTH),
        }
    }

    pub fn first_message(&self) -> String {
        format!("n,,{}", self.introduction())
    }

    pub fn prove(&self, password: &str, challenge: &[u8]) -> Result<Proof, String> {
        let challenge = String::from_utf8_lossy(challenge);
        let field = |name| challenge.split(',').find_map(|field| field.strip_prefix(name));
        let nonce = field("r=").filter(|nonce| nonce.starts_with(&self.nonce));
        let salt = field("s=").and_then(|salt| BASE64.decode_to_vec(salt).ok());
        let iterations = field("i=").and_then(|count| count.parse().ok());
        let (Some(nonce), Some(salt), Some(iterations)) = (nonce, salt, iterations) else {
            return Err("the broker's SCRAM challenge is not valid".into());
        };
        if !ITERATIONS.contains(&iterations) {
            return Err(format!(
                "the broker asks for {iterations} iterations, which is outside {ITERATIONS:?}"
            ));
        }
        let reply = format!("c=biws,r={nonce}");
        let transcript = format!("{},{challenge},{reply}", self.introduction());
        let signed = self.sign(password, &salt, iterations, transcript.as_bytes());
        let [proof, signature] = signed.map_err(|error| error.to_string())?;
        Ok(Proof {
            message: format!("{reply},p={}", BASE64.encode_to_string(proof)),
            expected_answer: format!("v={}", BASE64.encode_to_string(signature)),
        })
    }

    fn introduction(&self) -> String {
        format!("n={},r={}", self.user, self.nonce)
    }

    /// This method returns the client's proof and the server's signature.
    fn sign(
        &self,
        password: &str,
        salt: &[u8],
        iterations: usize,
        transcript: &[u8],
    ) -> Result<[Vec<u8>; 2], ErrorStack> {
        let mut salted = vec![0; self.digest.size()];
        openssl::pkcs5::pbkdf2_hmac(password.as_bytes(), salt, iterations, self.digest, &mut salted)?;
        let client_key = self.hmac(&salted, b"Client Key")?;
        let client_signature = self.hmac(&hash(self.digest, &client_key)?, transcript)?;
        let proof = client_key.iter().zip(client_signature).map(|(key, mask)| key ^ mask);
        let server_key = self.hmac(&salted, b"Server Key")?;
        Ok([proof.collect(), self.hmac(&server_key, transcript)?])
    }

    fn hmac(&self, key: &[u8], data: &[u8]) -> Result<Vec<u8>, ErrorStack> {
        let key = PKey::hmac(key)?;
        Signer::new(self.digest, &key)?.sign_oneshot_to_vec(data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHALLENGE: &str = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";

    fn example() -> Scram {
        Scram {
            nonce: "rOprNGfwEbeRWgbNEkqO".into(),
            ..Scram::new(ScramDigest::Sha256, "user")
        }
    }

    #[test]
    fn the_example_of_rfc_7677_gives_its_proof_and_signature() {
        let proof = example().prove("pencil", CHALLENGE.as_bytes()).unwrap();
        assert!(
            proof
                .message
                .ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=")
        );
        assert_eq!(proof.expected_answer, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    }

    #[test]
    fn a_challenge_with_another_nonce_or_few_iterations_gets_no_proof() {
        for (part, other) in [("r=rOpr", "r=else"), ("i=4096", "i=1"), ("s=W22", "s=!")] {
            let challenge = CHALLENGE.replace(part, other);
            assert!(example().prove("pencil", challenge.as_bytes()).is_err(), "{challenge}");
        }
    }
}
