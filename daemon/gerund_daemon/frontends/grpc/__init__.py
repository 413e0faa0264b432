"""The Open Inference Protocol over gRPC. `server` needs the extra [grpc]."""
