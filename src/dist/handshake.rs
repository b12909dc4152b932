//! The handshake in which rank 0 and another rank prove to each other that they know the run's
//! secret, without sending it. Until it succeeds, only a fixed number of bytes is ever read.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};

use super::World;

const PROTOCOL: [u8; 8] = *b"trainer1";
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct SecretKey([u8; 32]);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Challenge {
    protocol: [u8; 8],
    nonce: [u8; 32],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Claim {
    nonce: [u8; 32],
    rank: [u8; 4],
    size: [u8; 4],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SignedClaim {
    claim: Claim,
    proof: [u8; 32],
}

impl SecretKey {
    pub fn new(secret: &str) -> Self {
        Self(blake3::derive_key("trainer control channel", secret.trim().as_bytes()))
    }

    /// A `Hash` is compared in constant time.
    fn proof(&self, by: &str, challenge: &Challenge, claim: &Claim) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &[by.as_bytes(), bytes_of(challenge), bytes_of(claim)].concat())
    }
}

/// A connection to rank 0 that has proved nothing yet. It can never make rank 0 wait.
pub struct PendingPeer {
    pub stream: TcpStream,
    challenge: Challenge,
    since: Instant,
}

impl PendingPeer {
    pub fn challenge(mut stream: TcpStream) -> io::Result<Self> {
        let challenge = Challenge { protocol: PROTOCOL, nonce: rand::random() };
        stream.set_nonblocking(true)?;
        stream.write_all(bytes_of(&challenge))?;
        Ok(Self { stream, challenge, since: Instant::now() })
    }

    /// The rank that the peer has proved its right to; `None` while its answer is incomplete.
    pub fn examine(&mut self, key: SecretKey) -> io::Result<Option<World>> {
        let mut answer = SignedClaim::zeroed();
        match self.stream.peek(bytes_of_mut(&mut answer)) {
            Ok(bytes) if bytes == size_of::<SignedClaim>() => {}
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ if self.since.elapsed() > TIMEOUT => return Err(ErrorKind::TimedOut.into()),
            _ => return Ok(None),
        }
        self.stream.read_exact(bytes_of_mut(&mut answer))?;
        let SignedClaim { claim, proof } = answer;
        if key.proof("caller", &self.challenge, &claim) != proof {
            self.stream.write_all(&[0; 32])?;
            return Err(ErrorKind::PermissionDenied.into());
        }
        self.stream.write_all(key.proof("host", &self.challenge, &claim).as_bytes())?;
        self.stream.set_nonblocking(false)?;
        let [rank, size] = [claim.rank, claim.size].map(|n| u32::from_le_bytes(n) as usize);
        Ok(Some(World { rank, size }))
    }
}

/// The peer's side. Returns whether the two have the same secret.
pub fn introduce(stream: &mut TcpStream, key: SecretKey, world: World) -> io::Result<bool> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut challenge = Challenge::zeroed();
    stream.read_exact(bytes_of_mut(&mut challenge))?;
    if challenge.protocol != PROTOCOL {
        return Err(io::Error::other("another program has that port"));
    }
    let [rank, size] = [world.rank, world.size].map(|n| (n as u32).to_le_bytes());
    let claim = Claim { nonce: rand::random(), rank, size };
    let proof = key.proof("caller", &challenge, &claim).into();
    stream.write_all(bytes_of(&SignedClaim { claim, proof }))?;
    let mut reply = [0; 32];
    stream.read_exact(&mut reply)?;
    Ok(key.proof("host", &challenge, &claim) == reply)
}
