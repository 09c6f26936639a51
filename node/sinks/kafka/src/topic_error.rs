//! This module tells the errors of one topic from those that stop a whole task.

use tailrace_change::Error;

/// The error says why a topic cannot be used.
#[derive(Debug, Clone)]
pub enum TopicError {
    /// Kafka refuses this topic, and may well take others.
    Refused(Error),
    /// Kafka refuses its name, since another topic's differs from it only in `.` and `_`.
    Collides(Error),
    /// The fault is the cluster's or the pipeline's.
    Other(Error),
}

impl TopicError {
    /// This function returns an error of the topic alone in the inner result, and any other error in the outer one.
    pub fn split<T>(outcome: Result<T, Self>) -> Result<Result<T, Error>, Error> {
        match outcome {
            Ok(value) => Ok(Ok(value)),
            Err(Self::Refused(why) | Self::Collides(why)) => Ok(Err(why)),
            Err(Self::Other(error)) => Err(error),
        }
    }
}

impl From<Error> for TopicError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<TopicError> for Error {
    fn from(topic_error: TopicError) -> Self {
        let (TopicError::Refused(error) | TopicError::Collides(error) | TopicError::Other(error)) = topic_error;
        error
    }
}
